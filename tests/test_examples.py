"""Every example in the README, the docs, the docstrings and the notebooks runs."""

import doctest
import importlib
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import jax
import nbclient
import nbformat
import pytest

import optiq_optax

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [
    p for p in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if BLOCK.search(p.read_text())
]


@pytest.mark.parametrize(
    "page",
    [PAGES[0], *(pytest.param(page, marks=pytest.mark.slow) for page in PAGES[1:])],
    ids=lambda page: page.name,
)
def test_page(page):
    namespace = {}
    for block in BLOCK.findall(page.read_text()):
        exec(compile(block, str(page), "exec"), namespace)
    assert not jax.config.jax_enable_x64


@pytest.mark.slow
def test_docstrings():
    names = [info.name for info in pkgutil.walk_packages(optiq_optax.__path__, "optiq_optax.")]
    outcomes = [doctest.testmod(importlib.import_module(name)) for name in names]
    assert sum(outcome.attempted for outcome in outcomes) > 20
    assert not any(outcome.failed for outcome in outcomes)


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_notebook(path, monkeypatch, tmp_path):
    monkeypatch.setenv("OPTIQ_QUICK", "1")
    notebook = nbformat.read(path, 4)
    assert any(cell.get("outputs") for cell in notebook.cells), "Store it with its outputs."
    assert not any("benchmarks" in cell.source for cell in notebook.cells if "outputs" in cell)
    nbclient.execute(notebook, cwd=tmp_path)


@pytest.mark.slow
def test_quick_start():
    command = [sys.executable, "-m", "benchmarks.quickstart"]
    output = subprocess.check_output(command, cwd=ROOT, text=True)
    assert re.search(r"OptiQ +\| +0\.0748309\d* +\| 41 ", output)
    assert re.search(r"AdaptiveMomentum +\| 9[5-9]\.", output)
