import pytest

from mlxbridge.msl import builtin


@pytest.fixture
def generic_builds(monkeypatch):
    """New sizes share one build of each kernel, as they do once its specialisations are used up."""
    monkeypatch.setattr(builtin, "MAX_SPECIALISATIONS", 0)
