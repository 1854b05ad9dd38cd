"""Imports run one way, and only `algorithms/` knows an algorithm or an entry by its name."""

import ast
from pathlib import Path

import pytest

import shampoo_ref as sr

ROOT = Path(__file__).parents[2]
# From the bottom up. "" is the package itself, which has the public names.
LAYERS = ["backend", "linalg", "algorithms", "runtime", "methods", "variants", "recipe", "theory"]
LAYERS += ["", "adapters", "conformance"]


def sources(layer):
    if not layer:
        return [ROOT / "shampoo_ref/__init__.py"]
    place = ROOT / "shampoo_ref" / layer
    return sorted(place.rglob("*.py")) if place.is_dir() else [place.with_suffix(".py")]


def nodes(path):
    return ast.walk(ast.parse(path.read_text(encoding="utf-8")))


def imported_layers(path):
    for node in nodes(path):
        names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        for name in names:
            package, layer, *_ = [*name.split("."), ""]
            if package == "shampoo_ref":
                yield layer if layer in LAYERS else ""


@pytest.mark.parametrize("layer", LAYERS)
def test_no_layer_imports_a_later_one(layer):
    later = set(LAYERS[LAYERS.index(layer) + 1 :])
    found = {str(path): later.intersection(imported_layers(path)) for path in sources(layer)}
    assert found
    assert {path: layers for path, layers in found.items() if layers} == {}


def test_the_runtime_names_no_algorithm_and_no_entry():
    algorithms = set(sr.methods.__all__) - {"Method"}
    entries = {"squares", "factor", "factor0", "root", "root0", "basis0", "refresh_norm"}
    for path in sources("runtime"):
        for node in nodes(path):
            if isinstance(node, ast.Constant):
                assert node.value not in algorithms | entries | {"momentum"}, path
            elif isinstance(node, ast.Name):
                assert node.id not in algorithms, path
