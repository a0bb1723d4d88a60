import mlx.core as mx
import pytest


@pytest.fixture(autouse=True, scope="module")
def _without_compilation():
    """mlx-lm compiles its activations, which costs a run of the C++ compiler each."""
    mx.disable_compile()
    yield
    mx.enable_compile()
