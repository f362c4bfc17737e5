"""Every example in the README, the manual and the docstrings runs."""

import doctest
import importlib
import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from phidro.cli import app

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```(python|console)\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [
    page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if BLOCK.search(page.read_text("utf-8"))
]
WITH_DOCTESTS = [path for path in sorted(ROOT.glob("phidro/**/*.py")) if ">>> " in path.read_text("utf-8")]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_of_a_page_run_in_order(page, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    namespace = {"__name__": "__main__"}
    try:
        for language, code in BLOCK.findall(page.read_text("utf-8")):
            if language == "python":
                exec(compile(code, str(page), "exec"), namespace)
            for command in re.findall(r"^\$ phidro (.*)", code, re.MULTILINE):
                words, _, appended_to = command.partition(">>")
                outcome = CliRunner().invoke(app, shlex.split(words, comments=True))
                assert outcome.exit_code == 0, outcome.output
                if appended_to:
                    with open(appended_to.strip(), "a", encoding="utf-8") as file:
                        file.write(outcome.stdout)
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("path", WITH_DOCTESTS, ids=lambda path: path.stem)
def test_docstring_examples_print_what_they_show(path):
    name = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    failed, attempted = doctest.testmod(importlib.import_module(name))
    assert (failed, attempted > 0) == (0, True)
