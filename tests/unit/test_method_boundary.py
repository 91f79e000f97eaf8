"""Other layers ask a method what they need to know, and never which method it is."""

import ast
from importlib import import_module
from pathlib import Path

import pytest

import micefleet
from micefleet import methods

PACKAGE = Path(micefleet.__file__).parent
OTHERS = [path.relative_to(PACKAGE) for path in PACKAGE.rglob("*.py") if path.parent != PACKAGE / "methods"]
NAMES = set(methods._BUILT_IN)


def imported_methods(node):
    if isinstance(node, ast.Import):
        found = [import_module(each.name) for each in node.names if each.name.startswith(methods.__name__)]
    elif isinstance(node, ast.ImportFrom) and (node.module or "").startswith(methods.__name__):
        found = [getattr(__import__(node.module, fromlist=[each.name]), each.name) for each in node.names]
    else:
        return []
    # A whole module gives access to the classes that it defines.
    modules = [each for each in found if isinstance(each, type(methods))]
    found += [each for module in modules for each in vars(module).values()]
    return [each for each in found if isinstance(each, type) and methods.Method in each.__mro__[1:]]


def compared_names(node):
    if isinstance(node, ast.Compare):
        sides = [node.left, *node.comparators]
    elif isinstance(node, ast.MatchValue):
        sides = [node.value]
    else:
        return []
    # A pooled model's family may be called as a method is.
    if ast.unparse(sides[0]).rpartition(".")[2] == "family":
        return []
    literals = [each for side in sides for each in getattr(side, "elts", [side])]
    return [each.value for each in literals if isinstance(each, ast.Constant) and each.value in NAMES]


def breaches(source):
    return [
        node.lineno for node in ast.walk(ast.parse(source)) if imported_methods(node) or compared_names(node)
    ]


@pytest.mark.parametrize(
    "source",
    [
        "from micefleet.methods.norm import Norm",
        "from micefleet.methods import norm",
        "import micefleet.methods.norm",
        "draw.method == 'polr'",
        "method not in ('norm', 'pmm')",
        "match method:\n case 'pmm': pass",
    ],
)
def test_a_breach_is_seen(source):
    assert breaches(source)


@pytest.mark.parametrize("layer", sorted({path.parts[0] for path in OTHERS}))
def test_no_other_layer_imports_a_method_or_compares_with_its_name(layer):
    paths = [path for path in OTHERS if path.parts[0] == layer]
    assert not [f"{path}:{line}" for path in paths for line in breaches((PACKAGE / path).read_text("utf-8"))]
