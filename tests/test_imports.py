"""Imports point one way."""

import ast
from pathlib import Path

import pytest

import mlxbridge

PACKAGE = Path(__file__).parents[1] / "mlxbridge"

# A part may import from the layers after its own, and from no other part of its own layer.
LAYERS = [
    {"__main__"},
    {"cli"},
    {"selftest"},
    {"lm", "diagnostics", "noise"},
    {"runtime"},
    {"coreml", "coreai"},
    {"weights"},
    {"flexible", "formats"},
    {"lowering"},
    {"precision", "capture", "streaming"},
    {"graph", "features"},
    {"signal", "ssm"},
    {"ops"},
    {"common"},
    {"op"},
    {"cache", "msl"},
    {"accuracy", "internals"},
    {"arrays", "errors", "files", "pixels", "reference", "scans"},
]
DEPTH = {part: depth for depth, layer in enumerate(LAYERS) for part in layer}
CONVERSION, FUNCTIONS = (
    {
        "runtime",
        "coreml",
        "coreai",
        "weights",
        "flexible",
        "formats",
        "lowering",
        "precision",
        "capture",
        "graph",
    },
    {"features", "signal", "ssm", "ops", "common", "streaming"},
)


def imported_by(part):
    for path in [*PACKAGE.glob(f"{part}.py"), *PACKAGE.glob(f"{part}/**/*.py")]:
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom):
                assert not node.level, f"{path} has a relative import"
                yield from (f"{node.module}.{alias.name}" for alias in node.names)
            elif isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)


def parts_behind(name):
    """The package's own names, such as `mlxbridge.convert`, count as the parts that they come from."""
    package, first, *_ = *name.split("."), None
    if package != "mlxbridge":
        return set()
    homes = {home.split(".")[0] for home, names in mlxbridge._HOMES.items() if first in (None, *names)}
    return homes or {first}


def test_every_part_has_a_layer():
    found = {path.relative_to(PACKAGE).parts[0].removesuffix(".py") for path in PACKAGE.rglob("*.py")}
    assert found - {"__init__"} <= set(DEPTH)


@pytest.mark.parametrize("part", sorted(DEPTH))
def test_a_part_imports_only_from_lower_layers(part):
    used = set().union(*map(parts_behind, imported_by(part))) - {part}
    assert not {other for other in used if DEPTH[other] <= DEPTH[part]}
    if part in CONVERSION:
        assert not used & FUNCTIONS, "conversion knows the functions only through mlxbridge.op"
    if part != "selftest":
        assert "reference" not in used, "an oracle shares no code with what it checks"


def test_graphs_know_nothing_of_core_ml():
    assert not [name for name in imported_by("graph") if "coreml" in name]
