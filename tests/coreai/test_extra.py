"""coreai-core is optional and pinned, and only its public API is used."""

import importlib.metadata
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import mlx.core as mx
import pytest

import mlxbridge
from mlxbridge.coreai import library

ROOT = Path(__file__).parents[2]


def test_the_extra_is_the_release_that_is_required():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert extras["coreai"] == [f"coreai-core=={library.RELEASE}"]


@pytest.mark.parametrize("installed", [None, "1.0.0b2"])
def test_without_it_the_error_says_how_to_install_it(monkeypatch, installed, tmp_path):
    def version(name):
        if installed is None:
            raise importlib.metadata.PackageNotFoundError(name)
        return installed

    monkeypatch.setattr(importlib.metadata, "version", version)
    monkeypatch.setattr(library, "_imported_by", library._imported_by.__wrapped__)
    advice = re.escape("pip install 'mlxbridge[coreai]'")
    with pytest.raises(mlxbridge.MLXBridgeError, match=advice):
        mlxbridge.convert(lambda x: pytest.fail("it was traced"), mx.ones(2), format="coreai")
    (tmp_path / "m.aimodel").mkdir()
    with pytest.raises(mlxbridge.MLXBridgeError, match=advice):
        mlxbridge.load(tmp_path / "m.aimodel")


def test_nothing_else_imports_it(tmp_path):
    code = (
        "import sys, mlx.core as mx, mlxbridge, mlxbridge.cli;"
        "mlxbridge.convert(mx.sin, mx.ones(2)).save(sys.argv[1]); mlxbridge.load(sys.argv[1]);"
        "sys.exit('coreai' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path / "m.mlpackage"], check=True, cwd=ROOT)


def test_only_public_names_are_used():
    authoring = pytest.importorskip("coreai.authoring")
    source = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "mlxbridge/coreai").rglob("*.py"))
    assert set(re.findall(r"\bai\.(\w+)", source)) <= set(authoring.__all__)
    assert not re.findall(r"(?<!self)\._[a-zA-Z]\w*", source)
