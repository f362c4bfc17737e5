import ast
import inspect
import subprocess
import sys
from collections import Counter
from itertools import pairwise
from operator import attrgetter
from pathlib import Path
from typing import get_origin

import pytest

import phidro

PACKAGE = Path(phidro.__file__).parent
# A part may import only those before it.
ORDER = (
    "memory devices gradients progress seeding documents files distributions kernels batches divergences ambiguity "
    "theory gp models space criteria acquisition design surrogate policy decision study campaign plots page bench "
    "integrations cli"
)
RANK = {part: rank for rank, part in enumerate(ORDER.split())}


def parts_imported_by(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = "" if isinstance(node, ast.Import) else f"{node.module}."
            assert not getattr(node, "level", 0), f"{path} has a relative import"
            names = (f"{prefix}{alias.name}".split(".") for alias in node.names)
            yield from (name[1] for name in names if name[0] == "phidro" and name[1] != "__version__")


def test_imports_point_up_the_layout_only():
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}:
        part = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        imported = set(parts_imported_by(path))
        assert all(RANK[other] <= RANK[part] for other in imported), path
        basics = {"distributions", "divergences", "memory", "devices", "gradients", "seeding"}
        assert part != "design" or imported <= {"design", *basics}, path


def test_no_public_name_or_name_within_a_folder_means_two_things():
    paths = [path for path in PACKAGE.rglob("*.py") if path.name != "__init__.py"]
    nodes = [(path, node) for path in paths for node in ast.parse(path.read_text("utf-8")).body]
    classes = [(path.parent, node.name) for path, node in nodes if isinstance(node, ast.ClassDef)]
    for names in (classes, [*phidro.__all__, *phidro.design.__all__]):
        assert [name for name, count in Counter(names).items() if count > 1] == []


def test_the_default_loop_does_not_wait_for_botorch_or_for_symbolic_algebra():
    files = [f"examples/coating.{ending}" for ending in ("yaml", "csv")]
    code = f"import sys, phidro; study = phidro.Study.load({files[0]!r}).optimizer({files[1]!r}); study.ask(); "
    code += "study.recommend(); print(sorted({'botorch', 'gpytorch', 'scipy.stats', 'sympy'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=PACKAGE.parent, text=True) == "[]\n"


def test_help_does_not_wait_for_heavy_libraries():
    code = "import sys, phidro.cli; print(sorted({'torch', 'pandas', 'matplotlib'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=PACKAGE.parent, text=True) == "[]\n"


def written_docstring(name, value):
    """Read it from the source, since `__doc__` may be generated or inherited. That of a type alias follows it."""
    if not get_origin(value):
        node = ast.parse(inspect.getsource(value))
        return ast.get_docstring(node if inspect.ismodule(value) else node.body[0])
    for path in PACKAGE.rglob("*.py"):
        for node, following in pairwise(ast.parse(path.read_text("utf-8")).body):
            if isinstance(node, ast.Assign) and ast.unparse(node.targets) == name:
                return ast.get_docstring(ast.Module([following], []))


@pytest.mark.parametrize("name", [*phidro.__all__, *(f"design.{name}" for name in phidro.design.__all__)])
def test_every_public_name_resolves_and_is_documented(name):
    assert written_docstring(name.removeprefix("design."), attrgetter(name)(phidro))
