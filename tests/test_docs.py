import ast
import doctest
import importlib
import inspect
import pathlib
import pkgutil
import re

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import reloader
from tests.support import ROOT, run

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
NAMES = [found.name for found in pkgutil.walk_packages(reloader.__path__, "reloader.")]
MODULES = [importlib.import_module(name) for name in NAMES]
EXAMPLES = [test for module in MODULES for test in doctest.DocTestFinder().find(module) if test.examples]
PUBLIC = {name: getattr(reloader, name) for name in reloader.__all__}


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda page: page.name
)
def test_the_code_on_each_page_runs_and_checks_itself(page):
    code = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.S))
    assert "assert " in code
    if "num_workers=" in code:  # workers import the script that started them
        pathlib.Path("page.py").write_text(code)
        run("page.py")
    else:
        exec(compile(code, page, "exec"), {"__name__": "page"})


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.name)
def test_each_docstring_shows_what_happens(example):
    example.globs = {**PUBLIC, "torch": torch, "np": np, "DataLoader": DataLoader, **example.globs}
    assert not doctest.DocTestRunner().run(example).failed


@pytest.mark.parametrize("name", PUBLIC)
def test_the_reference_has_each_name_with_its_true_signature(name):
    expected = name
    if inspect.isfunction(PUBLIC[name]):
        parameters = inspect.signature(PUBLIC[name]).parameters.values()
        expected += str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))
    assert f"`{expected}" in (ROOT / "docs/api.md").read_text()


@pytest.mark.parametrize("name", [name for name in PUBLIC if inspect.isfunction(PUBLIC[name])])
def test_each_docstring_describes_every_argument(name):
    text = inspect.getdoc(PUBLIC[name])
    arguments = inspect.signature(PUBLIC[name]).parameters
    assert [each for each in arguments if f"`{each}" not in text and f"    {each}: " not in text] == []


def test_the_page_of_errors_quotes_true_messages():
    quoted = re.findall(r"^\| `(.+?)`", (ROOT / "docs/errors.md").read_text(), re.M)
    nodes = [node for module in (ROOT / "reloader").rglob("*.py") for node in ast.walk(ast.parse(module.read_text()))]
    texts = "\n".join(str(node.value) for node in nodes if isinstance(node, ast.Constant))
    assert quoted and [words for words in quoted if words not in texts] == []


def test_links_lead_to_files():
    links = [page.parent / link for page in PAGES for link in re.findall(r"\]\(([^)#]+)", page.read_text())]
    assert links and [link for link in links if not link.exists()] == []
