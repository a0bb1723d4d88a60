"""Imports point one way."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "mlxbridge"

# A part may import from the layers after its own, and from no other part of its own layer.
LAYERS = [
    {"__main__"},
    {"cli"},
    {"selftest"},
    {"lm", "diagnostics"},
    {"runtime"},
    {"coreml"},
    {"graph", "features"},
    {"signal", "ssm"},
    {"ops"},
    {"op"},
    {"msl"},
    {"arrays", "errors", "reference"},
]
DEPTH = {part: depth for depth, layer in enumerate(LAYERS) for part in layer}
CONVERSION, FUNCTIONS = {"runtime", "coreml", "graph"}, {"features", "signal", "ssm", "ops"}


def imported_by(part):
    for path in [*PACKAGE.glob(f"{part}.py"), *PACKAGE.glob(f"{part}/**/*.py")]:
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom):
                assert not node.level, f"{path} has a relative import"
                yield from (f"{node.module}.{alias.name}" for alias in node.names)
            elif isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)


@pytest.mark.parametrize(
    "part", sorted({path.stem for path in PACKAGE.glob("[a-z]*")} - {"py", "custom_kernels"})
)
def test_a_part_imports_only_from_lower_layers(part):
    used = {name.split(".")[1] for name in imported_by(part) if name.startswith("mlxbridge.")} & set(DEPTH)
    assert not {other for other in used - {part} if DEPTH[other] <= DEPTH[part]}
    if part in CONVERSION:
        assert not used & FUNCTIONS, "conversion knows the functions only through mlxbridge.op"


def test_graphs_know_nothing_of_core_ml():
    assert not [name for name in imported_by("graph") if "coreml" in name]
