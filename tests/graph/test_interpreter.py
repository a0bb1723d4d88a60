"""A traced graph, stored and interpreted on fresh input, gives what the function gives."""

import json

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mlxbridge.capture import trace
from mlxbridge.graph import interpret, storage

W = mx.random.normal((6, 64, 64), key=mx.random.key(0))
INDEX = mx.array([2, -1, 0])
PACKED = mx.quantize(W, bits=4)
CPU = {"stream": mx.cpu}


def assigned(x, subscript, value):
    x = x * 1
    x[subscript] = value
    return x


def square(x):
    return x[:, :4] + 4 * mx.eye(4)


def positive(x):
    return square(x) @ square(x).T


def whole(x):
    return (x * 50).astype(mx.int32)


def key_from(x):
    return (x[0, :2] * 1e6).abs().astype(mx.uint32)


def heads(x):
    return x.reshape(1, 4, 4, 16)


FUNCTIONS = {
    "unary": lambda x: [
        f(x / 8) for f in (mx.erfinv, mx.arctanh, mx.expm1, mx.log1p, mx.sign, mx.ceil, mx.tan)
    ],
    "logs": lambda x: [f(x.abs()) for f in (mx.log, mx.log2, mx.log10, mx.sqrt, mx.rsqrt)],
    "binary": lambda x: [f(x, x[0] + 9) for f in (mx.arctan2, mx.logaddexp, mx.remainder, mx.floor_divide)],
    "divmod": lambda x: mx.divmod(whole(x), 7),
    "bits": lambda x: [
        ~whole(x),
        whole(x) << 2,
        whole(x) >> 1,
        whole(x) & 5,
        whole(x) | 8,
        x.view(mx.uint16),
    ],
    "logic": lambda x: [
        (x > 0) & ~(x >= 1),
        (x < 0) | (x != 2),
        mx.array_equal(mx.log(x), mx.log(x), equal_nan=True),
    ],
    "reduce": lambda x: [x.sum(0), x.prod(), x.max(1), (x > 0).all(0), (x > 2).any(), x.argmin(0), x.var(1)],
    "scan": lambda x: [x.cumsum(1, reverse=True), x.cummax(0, inclusive=False), mx.logcumsumexp(x, 1)],
    "softmax": lambda x: [mx.softmax(x, -1), mx.softmax(x, 0), mx.logsumexp(x, -1)],
    "sort": lambda x: [
        mx.sort(x, 0),
        mx.argsort(x),
        mx.sort(mx.topk(x, 3)),
        mx.searchsorted(mx.sort(x[0]), x),
    ],
    "slices": lambda x: [x[::-1, 60:3:-7], x[1:, ::3], x[2::-2], *mx.split(x, [0, 3, 3], 1), x[:0]],
    "dynamic slices": lambda x: [
        mx.slice(x, x[0].argmax()[None] // 2, [1], (4, 9)),
        mx.slice_update(x, x[:2, :3], x[0].argmax()[None] // 2, [1]),
    ],
    "gather": lambda x: [
        x[INDEX],
        x[:, INDEX],
        x[INDEX, INDEX],
        W[x.argmax(0), 3:9],
        x[INDEX[:, None], None, INDEX],
    ],
    "take along": lambda x: [mx.take_along_axis(x, mx.argsort(x, 0), 0)],
    "scatter": lambda x: [
        assigned(x, INDEX, 1.0),
        assigned(x, (INDEX, slice(2, 9)), x[:3, :7]),
        x.at[:, INDEX].add(x[:, :3]),
        x.at[INDEX, INDEX].maximum(0.5),
        mx.put_along_axis(x, mx.argsort(x)[:, :2], mx.array(3.0), 1),
    ],
    "masked": lambda x: [assigned(x, x > 0, x.flatten()), assigned(x, x[:, 0] > 0, 2.0)],
    "updates": lambda x: [assigned(x, (slice(None, None, -2), slice(9)), x[:2, :9]), x.at[1:3].multiply(2.0)],
    "pad": lambda x: [mx.pad(x, [(1, 0), (2, 3)], constant_values=x[0, 0]), mx.pad(x[:0], 1)],
    "layout": lambda x: [
        mx.as_strided(x, (5, 7), (9, 2), 3),
        mx.tile(x, 2),
        mx.repeat(x, 3, 0),
        mx.contiguous(x.T),
    ],
    "products": lambda x: [x @ W, x @ W[0] + W[1, 0], W[0] @ x[0], mx.addmm(x, x, W[0], 0.5, 2.0)],
    "gathered": lambda x: [mx.gather_mm(x[:, None], W, rhs_indices=x.argmax(1) % 6)],
    "masked product": lambda x: [mx.block_masked_mm(x, W[0], 32, mx.array([[True, False]]))],
    "quantised": lambda x: [
        mx.quantized_matmul(x, *(part[0] for part in PACKED)),
        mx.gather_qmm(x[:, None], *PACKED, rhs_indices=x.argmax(1) % 6),
        mx.dequantize(*(part[0][x.argmax(1)] for part in PACKED)),
        mx.dequantize(*mx.quantize(x, mode="mxfp8"), mode="mxfp8"),
    ],
    "convolution": lambda x: [
        mx.conv1d(x.reshape(1, 32, 8), W[:, :3, :4], 2, 1, 2, groups=2),
        mx.conv_transpose2d(x.reshape(1, 8, 8, 4), W[:, :9, :4].reshape(6, 3, 3, 4), 2, 1),
    ],
    "fft": lambda x: [
        mx.fft.rfft(x, 63),
        mx.fft.irfft(x * 1j + x, 127),
        mx.fft.ifft2(x).conj(),
        mx.hadamard_transform(x),
    ],
    "decompositions": lambda x: [
        *mx.linalg.qr(square(x), **CPU),
        mx.linalg.svd(x, False, **CPU),
        *mx.linalg.eigh(positive(x), "U", **CPU),
        mx.linalg.eigvals(square(x), **CPU),
        mx.linalg.cholesky(positive(x), True, **CPU),
        mx.linalg.tri_inv(mx.triu(square(x)), True, **CPU),
        mx.linalg.inv(square(x), **CPU),
    ],
    "not exported": lambda x: [
        mx.linalg.solve(square(x), x, **CPU),
        *mx.linalg.lu(square(x), **CPU),
        *mx.linalg.slogdet(square(x), **CPU),
        mx.from_fp8(mx.to_fp8(x), mx.float32),
        mx.segmented_mm(x, W[0], mx.array([[0, 9], [9, 64]], mx.uint32)),
    ],
    "random from a key": lambda x: [
        mx.random.normal((7,), key=key_from(x)),
        mx.random.uniform(shape=(3, 3), dtype=mx.float16, key=key_from(x)),
        mx.random.split(key_from(x), 3),
    ],
    "fast": lambda x: [
        mx.fast.rms_norm(x, None, 0.1),
        mx.fast.layer_norm(x, W[0, 0], None, 0.1),
        mx.fast.rope(heads(x), 8, traditional=True, base=1e6, scale=0.5, offset=x.argmax()),
        mx.fast.scaled_dot_product_attention(
            heads(x), heads(x)[:, :2], heads(x)[:, 2:], scale=0.3, mask="causal"
        ),
    ],
    "empty": lambda x: [
        mx.concatenate([x[:0], x]),
        x[:0].sum(0) + x,
        x[:, :0] @ W[0, :0],
        assigned(x, slice(0), 1),
    ],
}


def assert_interpreted(fn, example, fresh):
    arrays = {}
    stored = json.dumps(storage.to_json(trace(fn, example), arrays))
    results = interpret(storage.from_json(json.loads(stored), arrays), [fresh])
    for i, (result, expected) in enumerate(zip(results, fn(fresh), strict=True)):
        assert (result.shape, result.dtype) == (expected.shape, expected.dtype), i
        assert mx.allclose(result, expected, 1e-5, 1e-4, equal_nan=True), i


@pytest.mark.parametrize("name", FUNCTIONS)
def test_interpreter(name):
    assert_interpreted(FUNCTIONS[name], *mx.random.normal((2, 4, 64), key=mx.random.key(1)))


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.integers(1, 4), st.booleans()), min_size=1, max_size=4), st.randoms())
def test_reshapes_of_broadcasts(axes, random):
    full = [size for size, _ in axes]
    factors = [factor for size in full for factor in ((2, 2) if size == 4 else (size,))]
    target = [1]
    for factor in factors if random.random() < 0.7 else random.sample(factors, len(factors)):
        target = [*target, factor] if random.random() < 0.6 else [*target[:-1], target[-1] * factor]
    x = mx.array(np.random.default_rng(0).random([1 if repeated else size for size, repeated in axes]))
    assert_interpreted(lambda x: [mx.exp(mx.broadcast_to(x, full).reshape(target)) + 1], x, x + 1)
