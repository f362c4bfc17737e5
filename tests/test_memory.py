import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch

from phidro import memory

GB = 10**9
UNDER_A_LIMIT = """
import resource, psutil, torch
from phidro.memory import require_memory

held = torch.empty(10**9, dtype=torch.uint8)
limit = psutil.Process().memory_info().{usage} + 500_000_000
resource.setrlimit(resource.{kind}, (limit, limit))
require_memory(4e8 / 8, "This", torch.device("cpu"))
torch.empty(400_000_000, dtype=torch.uint8)
require_memory(6e8 / 8, "That", torch.device("cpu"))
"""


def version_2(limit, used, cache=0):
    stat = f"anon {used - cache}\nactive_file {cache // 2}\ninactive_file {cache // 2}\n"
    return {"memory.max": limit, "memory.current": used, "memory.stat": stat}


def version_1(limit, used, cache=0):
    stat = f"inactive_file 0\ntotal_active_file {cache // 2}\ntotal_inactive_file {cache // 2}\n"
    return {"memory.limit_in_bytes": limit, "memory.usage_in_bytes": used, "memory.stat": stat}


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces these limits")
@pytest.mark.parametrize(("kind", "usage"), [("RLIMIT_AS", "vms"), ("RLIMIT_DATA", "data")])
def test_a_refusal_respects_what_the_process_limit_leaves(kind, usage):
    command = [sys.executable, "-c", UNDER_A_LIMIT.format(kind=kind, usage=usage)]
    result = subprocess.run(command, cwd=Path(memory.__file__).parents[1], capture_output=True, text=True)
    assert result.stderr.endswith("MemoryError: That needs 0.6 GB, but cpu has 0.5 GB free.\n")


CONTAINERS = {  # the process's groups, the files of each group, and the GB left on a host with 50 free
    "version 2": ("0::/", {"": version_2(4 * GB, GB)}, 3),
    "version 2 with page cache": ("0::/", {"": version_2(4 * GB, 4 * GB, cache=2 * GB)}, 2),
    "version 1 with page cache": ("4:memory:/a\n1:cpu:/b\n0::/", {"memory/a": version_1(4 * GB, 3 * GB, 2 * GB)}, 3),
    "version 1 mounted at its own group": ("4:memory:/docker/a", {"memory": version_1(4 * GB, GB)}, 3),
    "a tighter parent": ("0::/a/b", {"a/b": version_2(9 * GB, GB), "a": version_2(6 * GB, 4 * GB)}, 2),
    "a limit on the parent alone": ("0::/a/b", {"a/b": version_2("max", GB), "a": version_2(6 * GB, GB)}, 5),
    "over the limit": ("0::/", {"": version_2(GB, 2 * GB)}, 0),
    "version 2 with no limit": ("0::/", {"": version_2("max", GB)}, 50),
    "version 1 with no limit": ("4:memory:/", {"memory": version_1(2**63 - 4096, GB)}, 50),
    "no cgroups": (None, {}, 50),
}


@pytest.mark.parametrize(("membership", "groups", "left"), CONTAINERS.values(), ids=CONTAINERS)
def test_a_refusal_respects_what_the_container_leaves(membership, groups, left, tmp_path, monkeypatch):
    if membership:
        (tmp_path / "cgroup").write_text(f"{membership}\n")
    for group, files in groups.items():
        (tmp_path / group).mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            (tmp_path / group / name).write_text(str(content))
    monkeypatch.setattr(memory, "_MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    monkeypatch.setattr(memory, "_left_by_rlimits", list)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=50 * GB))
    memory.require_memory(left * GB / 8, "This", torch.device("cpu"))
    with pytest.raises(MemoryError, match=f"That needs {left + 1}.0 GB, but cpu has {left}.0 GB free"):
        memory.require_memory((left + 1) * GB / 8, "That", torch.device("cpu"))
