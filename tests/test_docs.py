"""Every example in the docstrings and the manual runs."""

import doctest
import inspect
import os
import re
import subprocess
import sys
from importlib import import_module
from importlib.util import find_spec

import numpy as np
import pytest

from sparsebn.cli import main
from tests.support import ROOT, draw

PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if "```py" in page.read_text("utf-8")
]
MODULES = sorted(
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for path in (ROOT / "sparsebn").rglob("*.py")
    if ">>> " in path.read_text("utf-8")
)
INTERNAL = {"on_host", "host_indices", "extra_repr", "reset_parameters"}
"""Methods for the library's own use, or for PyTorch's."""


def lacks(code):
    """The optional packages that the code uses, and that are not installed."""
    optional = "torch", "paddle", "spconv", "dask", "matplotlib", "pandas", "sklearn"
    used = (
        name for name in optional if re.search(rf"(import |from |to_|sparsebn\.){name}\b", code)
    )
    missing = {name for name in used if not find_spec(name)}
    return missing | ({"torch"} if "spconv" in code and not find_spec("torch") else set())


@pytest.mark.parametrize("name", MODULES)
def test_docstrings(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    examples = [test for test in doctest.DocTestFinder().find(import_module(name)) if test.examples]
    runner, missing = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS), set()
    for test in examples:
        lacking = lacks("".join(example.source for example in test.examples))
        missing |= lacking
        assert lacking or runner.run(test).failed == 0
    assert examples
    if missing:
        pytest.skip(f"some examples need {', '.join(missing)}")


def public_callables(package):
    for name in package.__all__:
        if callable(member := getattr(package, name)):
            yield name, member
            own = vars(member) if inspect.isclass(member) else {}
            for key in own:
                method = getattr(member, key, None)
                if key[0] != "_" and (inspect.isfunction(method) or inspect.ismethod(method)):
                    yield f"{name}.{key}", method


@pytest.mark.parametrize("package", ["", "torch", "spconv", "paddle", "dense", "dask", "testing"])
def test_public_names_list_their_parameters_and_have_an_example(package):
    lacking = []
    for name, member in public_callables(import_module(f"sparsebn.{package}".rstrip("."))):
        if name.rpartition(".")[2] in INTERNAL or name == "ConvAlgo":
            continue
        text = inspect.getdoc(member) or ""
        listed = re.findall(r"\w+", " ".join(re.findall(r"^([\w*, ]+)(?: :|$)", text, re.M)))
        for parameter in inspect.signature(member).parameters.values():
            if (
                parameter.name not in (*listed, "self")
                and parameter.name[0] != "_"
                and "VAR" not in parameter.kind.name
            ):
                lacking.append(f"{name}: {parameter.name}")
        lacking += [f"{name}: an example"] * (">>>" not in text)
    assert not lacking, ", ".join(lacking)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_manual(page, tmp_path, monkeypatch):
    blocks = re.findall(
        r"^```(python|pycon)\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL
    )
    code = "".join(block for _, block in blocks)
    if missing := lacks(code):
        pytest.skip(f"the page needs {', '.join(missing)}")

    monkeypatch.chdir(tmp_path)
    names = {"__name__": "manual"}
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
    for language, block in blocks:
        if language == "python":
            exec(compile(block, page.name, "exec"), names)
        else:
            example = doctest.DocTestParser().get_doctest(block, names, page.name, None, 0)
            assert runner.run(example, clear_globs=False).failed == 0
            names = example.globs


def test_the_manuals_commands(tmp_path, monkeypatch):
    pytest.importorskip("tqdm")
    monkeypatch.chdir(tmp_path)
    commands = re.findall(
        r"^    sparsebn (.*)", (ROOT / "docs" / "scaling.md").read_text("utf-8"), re.M
    )
    for folder, *options in map(str.split, commands):
        (tmp_path / folder).mkdir()
        np.save(tmp_path / folder / "tile.npy", draw((99, 4)))
        assert main([folder, *options]) == 0
    assert len(list(tmp_path.glob("*/tile.npz"))) == len(commands) > 0


@pytest.mark.slow
def test_the_manuals_torchrun_example(tmp_path):
    pytest.importorskip("torch")
    page = (ROOT / "docs" / "scaling.md").read_text("utf-8")
    script, arguments = re.search(r"```python\n(.*?)```\s+torchrun (.*?)\n", page, re.S).groups()
    (tmp_path / "train.py").write_text(script, "utf-8")
    command = [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1"]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    job = subprocess.run([*command, *arguments.split()], cwd=tmp_path, env=environment, timeout=200)
    assert job.returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_notebooks(path, tmp_path):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    notebook = nbformat.read(path, as_version=4)
    stored = [len(cell.get("outputs", ())) > 0 for cell in notebook.cells]
    nbclient.NotebookClient(
        notebook, timeout=300, resources={"metadata": {"path": str(tmp_path)}}
    ).execute()
    assert any(stored)
    assert [len(cell.get("outputs", ())) > 0 for cell in notebook.cells] == stored
