import mlx.core as mx
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from mlxbridge.scans import Along, Layout, scan

OPTIONS = st.fixed_dictionaries({"reverse": st.booleans(), "in_pairs_above": st.sampled_from([None, 1, 5])})


class Words(Layout):
    def length(self, items):
        return len(items)

    def take(self, items, places):
        return [items[i] for i in places]

    def join(self, parts):
        return [word for part in parts for word in part]

    def interleave(self, even, odd):
        words = even + odd
        words[::2], words[1::2] = even, odd
        return words


@given(st.text(max_size=70), OPTIONS)
def test_items_are_combined_in_order_and_the_level_gives_their_span(text, options):
    def combine(earlier, later, level):
        assert {len(word) for word in later} == {2**level}
        return [first + second for first, second in zip(earlier, later, strict=True)]

    places = range(len(text))
    expected = [text[i:][::-1] if options["reverse"] else text[: i + 1] for i in places]
    assert scan(combine, list(text), Words(), **options) == expected


@given(st.integers(1, 70), OPTIONS)
def test_a_recurrence_on_a_pair_of_arrays(length, options):
    a, b = np.random.default_rng(length).uniform(-1, 1, (2, 3, length))
    expected, state = np.zeros_like(b), 0
    for t in range(length)[:: -1 if options["reverse"] else 1]:
        expected[:, t] = state = a[0, t] * state + b[:, t]

    def combine(earlier, later, level):
        return later[0] * earlier[0], later[0] * earlier[1] + later[1]

    _, states = scan(combine, (mx.array(a[:1]), mx.array(b)), Along(1), **options)
    np.testing.assert_allclose(states, expected, atol=1e-5)
