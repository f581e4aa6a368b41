import ast
import subprocess
import sys
from pathlib import Path

import pytest

import sparsebn as sb
from tests.support import ROOT


def test_type_checkers_see_the_names_that_are_loaded():
    tree = ast.parse(Path(sb.__file__).read_text("utf-8"))
    typed = next(node for node in tree.body if isinstance(node, ast.If)).body
    declared = {(node.module, alias.name) for node in typed for alias in node.names}
    homes = sb._NAMES_BY_MODULE
    assert declared == {(f"sparsebn.{home}", name) for home in homes for name in homes[home]}
    assert sorted(name for _, name in declared) == sorted(sb.__all__)
    assert set(sb.__all__) <= set(dir(sb))


def test_names_and_submodules_load_on_first_use():
    script = """if True:
        import sys, sparsebn as sb
        assert "numba" not in sys.modules
        assert sb.core.Gradients is sb.Gradients
        assert not {"torch", "pandas", "sklearn", "matplotlib"} & set(sys.modules)
    """
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


@pytest.mark.parametrize("name", ["batchnorm", "__main__", "core.forward", ""])
def test_other_names_are_attribute_errors(name):
    with pytest.raises(AttributeError, match="no attribute"):
        getattr(sb, name)
