import mlx.core as mx
import pytest

from mlxbridge.msl import builtin


@pytest.fixture
def generic_builds(monkeypatch):
    """New sizes share one build of each kernel, as they do once its specialisations are used up."""
    monkeypatch.setattr(builtin, "MAX_SPECIALISATIONS", 0)


@pytest.fixture
def specialised_builds(monkeypatch):
    """Each set of sizes gets its own build, as a user's do, however many sizes earlier tests have used."""
    monkeypatch.setattr(builtin, "MAX_SPECIALISATIONS", 10_000)


@pytest.fixture
def uncompiled():
    """Each of mlx-lm's compiled functions would cost a C++ build."""
    mx.disable_compile()
    yield
    mx.enable_compile()
