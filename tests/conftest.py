import pytest
from hypothesis import HealthCheck, settings
from parity import KERNEL_PATHS, on_path

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(params=KERNEL_PATHS)
def target(request):
    """Runs a test once on each target that kernels have on this machine."""
    with on_path(request.param):
        yield request.param
