import numpy as np
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from mlxbridge.flexible.staircases import staircase


@settings(max_examples=200)
@given(st.integers(2, 700), st.integers(0, 699), st.sampled_from([-3, 1, 64]), st.integers(0, 99))
def test_trying_its_edges_finds_a_stride_exactly(period, offset, scale, seed):
    def truth(n):
        return scale * ((n + offset) // period) + 5

    sizes = {1, 20_000, *np.random.default_rng(seed).integers(1, 20_000, 12).tolist()}
    for _ in range(30):
        known = np.array(sorted(sizes))
        found = staircase(0, known, truth(known))
        assume(found)
        if found.is_certain:
            break
        sizes.update(found.edges(1, 20_000))
    everything = np.arange(1, 20_001)
    assert np.ptp(truth(everything) - scale * found(everything)) == 0
