import ast
import subprocess
import sys
from pathlib import Path

import pytest

import phidro

PACKAGE = Path(phidro.__file__).parent
# A part may import only those before it.
ORDER = (
    "memory seeding documents divergences ambiguity theory gp models space acquisition design study campaign plots "
    "bench integrations cli"
)
RANK = {part: rank for rank, part in enumerate(ORDER.split())}


def parts_imported_by(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = "" if isinstance(node, ast.Import) else f"{node.module}."
            assert not getattr(node, "level", 0), f"{path} has a relative import"
            names = (f"{prefix}{alias.name}".split(".") for alias in node.names)
            yield from (name[1] for name in names if name[0] == "phidro")


def test_imports_point_up_the_layout_only():
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}:
        part = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        imported = set(parts_imported_by(path))
        assert all(RANK[other] <= RANK[part] for other in imported), path
        assert part != "design" or imported <= {"design", "divergences", "memory", "seeding"}, path


def test_help_does_not_wait_for_heavy_libraries():
    code = "import sys, phidro.cli; print(sorted({'torch', 'pandas', 'matplotlib'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=PACKAGE.parent, text=True) == "[]\n"


@pytest.mark.parametrize("name", phidro.__all__)
def test_every_public_name_resolves_and_is_documented(name):
    assert getattr(phidro, name).__doc__
