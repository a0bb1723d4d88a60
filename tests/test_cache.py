"""The fixed-size cache gives what attention over the whole sequence gives, in MLX and in a saved package."""

import copy

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from parity import assert_close

import mlxbridge
from mlxbridge.cache import KVCache, LayerCache
from mlxbridge.coreml.reader import read_package


def attention(x, window=None):
    """Causal self-attention on [batch, heads, tokens, size], in float64."""
    x = np.asarray(x, np.float64)
    ages = np.subtract.outer(*[np.arange(x.shape[2])] * 2)
    weights = np.exp(x @ x.mT) * (ages >= 0) * (ages < (window or np.inf))
    return weights / weights.sum(-1, keepdims=True) @ x


def attend(x, layer):
    mask = layer.make_mask(x.shape[2])
    return mx.fast.scaled_dot_product_attention(x, *layer.update_and_fetch(x, x), scale=1, mask=mask)


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 2)), min_size=1, max_size=5))
def test_padded_chunks_of_any_length_equal_one_call(chunks):
    total = sum(count for count, _ in chunks) + 1
    x = mx.random.normal((2, 3, total, 4), key=mx.random.key(total))
    cache = KVCache.zeros(layers=1, heads=3, slots=total + 1, size=4, batch=2, dtype=mx.float32)
    results = []
    for count, padding in [*chunks, (1, 0)]:
        if count + padding:
            (layer,), start = cache.layers(), cache.position.item()
            chunk = mx.pad(
                x[:, :, start : start + count], [(0, 0), (0, 0), (0, padding), (0, 0)], "constant", 3
            )
            results.append(attend(chunk, layer)[:, :, :count])
            assert layer.keys.shape[2] == total + 1
            cache.append([layer.new], count)
    assert_close(mx.concatenate(results, 2), attention(x), 1e-5)


@pytest.mark.parametrize("slots", [4, 5, 8])
def test_a_sliding_window_is_a_ring(slots):
    x, ring = mx.random.normal((1, 1, 18, 4), key=mx.random.key(0)), mx.zeros((1, 1, slots, 4))
    results = []
    for start in range(0, 18, 3):
        layer = LayerCache(ring, ring, mx.array(start), window=5)
        results.append(attend(x[:, :, start : start + 3], layer))
        ring[:, :, (start + mx.arange(3)) % slots] = layer.new.keys
    assert_close(mx.concatenate(results, 2), attention(x, window=5), 1e-5)


class Decoder(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(50, 32), nn.RMSNorm(32)
        self.blocks = [[nn.Linear(32, 96), nn.Linear(32, 32)] for _ in range(2)]
        self.gain = gain

    def __call__(self, tokens, layers=(None, None)):
        x = self.embedding(tokens)
        for (project, out), layer in zip(self.blocks, layers, strict=True):
            q, k, v = mx.split(mx.unflatten(project(self.norm(x)), -1, (6, 16)).swapaxes(1, 2), 3, axis=1)
            k, v = layer.update_and_fetch(k, self.gain * v) if layer else (k, self.gain * v)
            mask = layer.make_mask(tokens.shape[1]) if layer else "causal"
            y = mx.fast.scaled_dot_product_attention(q, k, v, scale=0.25, mask=mask)
            x = x + out(y.swapaxes(1, 2).flatten(2))
        return self.embedding.as_linear(self.norm(x))


@pytest.mark.parametrize("gain", [1, 4000])
def test_a_saved_decoder_fills_its_last_slot_and_never_widens_the_cache(tmp_path, gain):
    mx.random.seed(0)
    model, tokens = Decoder(gain), mx.random.randint(0, 50, (1, 16))

    def decode(tokens, cache):
        layers = cache.layers()
        return model(tokens, layers), [layer.new for layer in layers]

    cache = KVCache.zeros(layers=2, heads=2, slots=16, size=16)
    examples = {f"read_{n}": mlxbridge.Example(decode, [tokens[:, -n:], cache]) for n in (1, 5)}
    mlxbridge.convert_functions(examples).save(tmp_path / "decoder.mlpackage")
    program, results = mlxbridge.load(tmp_path / "decoder.mlpackage"), []
    for chunk in mx.split(tokens, [5, 6, 11, 12, 13, 14, 15], axis=1):
        logits, new = program(chunk, cache)
        cache.append(new)
        results.append(logits)
    assert_close(mx.concatenate(results, 1), model(tokens), 1e-2)
    for function in read_package(tmp_path / "decoder.mlpackage").functions.values():
        ops = function.block.ops
        assert {op.input("x").shape[-1] for op in ops if op.type == "softmax"} == {16}
        makers = {op.outputs[0]: op for op in ops}
        assert [op.type for op in ops].count("select") == 1, "the layers share one mask"
        for total in (makers[op.input("x")] for op in ops if op.type == "softmax" and gain == 1):
            assert (total.type, makers[total.input("x")].type) == ("add", "matmul")
        widened = [y.shape for op in ops for y in op.outputs if y.dtype == "fp32" and len(y.shape) == 4]
        assert not [shape for shape in widened if shape[2] > 5]


def test_it_stands_in_for_the_cache_of_mlx_lm():
    llama = pytest.importorskip("mlx_lm.models.llama")
    model = llama.Model(llama.ModelArgs("llama", 32, 2, 32, 4, 1e-5, 50, num_key_value_heads=2))
    tokens, cache = mx.arange(7)[None], KVCache.zeros(layers=2, heads=2, slots=8, size=8)
    for chunk in mx.split(tokens, [4, 5], axis=1):
        layers = cache.layers()
        logits = model(chunk, cache=layers)
        cache.append([layer.new for layer in layers])
    assert_close(logits, model(tokens)[:, 5:], 2e-3)


def test_a_copy_is_a_snapshot():
    cache = KVCache.zeros(layers=1, heads=1, slots=4, size=2)
    snapshot = copy.copy(cache)
    cache.append([(mx.ones((1, 1, 2, 2)),) * 2])
    assert cache.keys[0].sum() == 4
    assert not snapshot.keys[0].any() and snapshot.position.item() == 0


@pytest.mark.parametrize(
    ("new", "count", "message"),
    [
        ([], None, "has 1 layers, but there are entries for 0"),
        ([(mx.ones((1, 1, 5, 2)),) * 2], 1, "holds 0 tokens in 4 slots, so 5 more do not fit"),
        ([(mx.ones((1, 1, 2, 2)),) * 2], 3, "count must be from 0 to the call's 2 tokens"),
        ([(mx.ones((1, 1, 2)),) * 2], None, r"must have shape \(1, 1, tokens, 2\)"),
        ([(mx.ones((1, 1, 2, 2)), mx.full((1, 1, 2, 2), 1e5))], None, "not finite"),
    ],
)
def test_entries_that_do_not_fit_are_refused_and_nothing_is_lost(new, count, message):
    cache = KVCache.zeros(layers=1, heads=1, slots=4, size=2)
    with pytest.raises(ValueError, match=message):
        cache.append(new, count)
    assert not cache.keys[0].any() and cache.position.item() == 0
