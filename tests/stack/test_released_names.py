"""Whatever the first release's notebooks take from the kit is still there, and takes their call."""

import ast
import inspect
import json
from pathlib import Path

import pytest

NOTEBOOKS = sorted(Path(__file__).parents[1].glob("host/stored/released/notebooks/*.ipynb"))


def imports_of(tree):
    names = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "kit":
            exec(ast.unparse(node), names)
    return names


def resolve(node, names):
    """What a dotted name stands for, if it starts at one of `names`."""
    if isinstance(node, ast.Name):
        return names.get(node.id)
    if isinstance(node, ast.Attribute) and (owner := resolve(node.value, names)) is not None:
        return getattr(owner, node.attr)
    return None


def use_names(source):
    """Raises for a name that is gone, or a call that no longer fits. Gives the calls' count."""
    tree = ast.parse(source)
    names, calls = imports_of(tree), 0
    for node in ast.walk(tree):
        resolve(node, names)
        if isinstance(node, ast.Call) and (function := resolve(node.func, names)):
            given = [value for value in node.args if not isinstance(value, ast.Starred)]
            named = {keyword.arg: None for keyword in node.keywords if keyword.arg}
            signature = inspect.signature(function)
            unpacks = len(given) + len(named) < len(node.args) + len(node.keywords)
            (signature.bind_partial if unpacks else signature.bind)(*given, **named)
            calls += 1
    return calls


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_released_notebooks_names_resolve(path):
    cells = json.loads(path.read_text(encoding="utf-8"))["cells"]
    assert use_names("\n".join("".join(c["source"]) for c in cells if c["cell_type"] == "code"))


@pytest.mark.parametrize(
    ("source", "error"),
    [
        ("from kit.checks import gone", ImportError),
        ("from kit import checks\nchecks.Recipe.gone", AttributeError),
        ("from kit.devices import open_device\nopen_device('cpu', gone=1)", TypeError),
    ],
)
def test_a_lost_name_would_be_noticed(source, error):
    with pytest.raises(error, match="gone"):
        use_names(source)
