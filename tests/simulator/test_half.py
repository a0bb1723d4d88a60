import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlxbridge.coreml.simulator.half import rounded, widened

EVERY_HALF = np.arange(1 << 16, dtype=np.uint16).view(np.float16)


@pytest.fixture(autouse=True)
def _overflow_is_meant():
    with np.errstate(all="ignore"):
        yield


def assert_rounds_as_numpy(x):
    result, expected = rounded(x), x.astype(np.float16).astype(np.float32)
    np.testing.assert_array_equal(result, expected)
    np.testing.assert_array_equal(np.signbit(result[result == 0]), np.signbit(expected[expected == 0]))


def test_every_tie_and_its_neighbours_round_as_numpy_does():
    exact = np.sort(EVERY_HALF[np.isfinite(EVERY_HALF)].astype(np.float32))
    ties = np.append((exact[1:] + exact[:-1]) / 2, np.float32([65520, -65520]))
    assert_rounds_as_numpy(np.concatenate([exact, ties, np.nextafter(ties, 1e9), np.nextafter(ties, -1e9)]))


@given(st.integers(0, 2**32), st.integers(1, 100_000))
def test_any_bits_round_as_numpy_does(seed, rows):
    bits = np.random.default_rng(seed).integers(1 << 32, size=(rows, 2), dtype=np.uint32)
    assert_rounds_as_numpy(bits.view(np.float32).T)


@pytest.mark.parametrize("halves", [EVERY_HALF, np.tile(EVERY_HALF[np.isfinite(EVERY_HALF)], 3)])
def test_every_half_widens_exactly(halves):
    np.testing.assert_array_equal(widened(halves).view(np.uint32), halves.astype(np.float32).view(np.uint32))
