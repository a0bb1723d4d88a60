"""`help()`, tab completion and a type checker are enough to call every public function."""

import doctest
import inspect
import pkgutil
import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
import scipy.signal

import mlxbridge

ROOT = Path(__file__).parents[1]
NAMES = ("features", "ops", "signal", "ssm", "streaming")
PACKAGES = {name: import_module(f"mlxbridge.{name}") for name in NAMES}
# What an example may use without importing it.
GIVEN = {"mlxbridge": mlxbridge, "mx": mx, "np": np, "scipy": scipy, **PACKAGES}
FUNCTIONS = [
    pytest.param(getattr(package, name), id=f"{package.__name__}.{name}")
    for package in (mlxbridge, *PACKAGES.values())
    for name in package.__all__
    if inspect.isfunction(getattr(package, name))
]


def modules_with_examples():
    for found in pkgutil.walk_packages(mlxbridge.__path__, "mlxbridge."):
        if ">>>" in Path(found.module_finder.find_spec(found.name).origin).read_text(encoding="utf-8"):
            yield found.name


@pytest.mark.parametrize("name", list(modules_with_examples()))
def test_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    results = doctest.testmod(import_module(name), extraglobs=GIVEN, optionflags=doctest.ELLIPSIS)
    assert results.attempted and not results.failed


@pytest.mark.parametrize("function", FUNCTIONS)
def test_a_docstring_is_enough_to_call_its_function(function):
    text, signature = inspect.getdoc(function), inspect.signature(function)
    section = re.search(r"^Args:\n((?: .*\n)+)", text, re.MULTILINE)
    described = re.findall(r"^    ([\w*, ]+):", section[1] if section else "", re.MULTILINE)
    assert set(re.findall(r"\w+", " ".join(described))) == set(signature.parameters)
    assert ">>> " in text
    assert signature.return_annotation in (None, "None") or re.search(
        "^(Returns|Yields):$", text, re.MULTILINE
    )
    assert signature.return_annotation not in ("Any", inspect.Signature.empty)
    assert "numpy.ndarray | collections.abc.Sequence" not in str(signature), "an alias is spelt out"
    if function.__module__.startswith("mlxbridge.signal") and hasattr(scipy.signal, function.__name__):
        assert f"Unlike `scipy.signal.{function.__name__}`" in text


@pytest.mark.parametrize(
    "package",
    [mlxbridge, *PACKAGES.values()],
    ids=lambda package: package.__name__,
)
def test_completion_shows_the_public_names(package):
    assert dir(package) == sorted(package.__all__)


def test_mypy_accepts_right_calls_and_rejects_wrong_ones():
    """Each wrong call there is marked to be ignored, and mypy reports a mark that is not needed."""
    command = [sys.executable, "-m", "mypy", "tests/typed_calls.py"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
