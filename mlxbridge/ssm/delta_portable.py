"""The delta rule and RWKV-7 in plain MLX ops.

Within a block of tokens, whatever is read from the state is an affine function of the state that enters the
block. Neighbouring blocks are merged until they are chunks, and a log-depth scan joins those. Nothing is
divided or inverted, so gates may be zero, and no token reaches an earlier one.
"""

from typing import NamedTuple

import mlx.core as mx

from mlxbridge.common.matmul import exact_matmul
from mlxbridge.op import Arrays
from mlxbridge.scans import Along, scan
from mlxbridge.ssm.arguments import Pair

_CHUNK = 64


class _Blocks(NamedTuple):
    """Blocks of tokens, along the first axis.

    Attributes:
        reads: [blocks, tokens, 3, K + V]. The two values that a token writes, and its output: each is
            state @ read[:K] + read[K:].
        writers: [blocks, tokens, 2, K]. The keys of those two values, decayed until the block's end.
        kept: [blocks, 1, 1, K]. The block's decay.
    """

    reads: mx.array
    writers: mx.array
    kept: mx.array

    @property
    def writes(self) -> Pair:
        """The values written and their keys, each as [blocks, 2·tokens, channels]."""
        return self.reads[:, :, :2].flatten(1, 2), self.writers.flatten(1, 2)


def delta_form(
    q: mx.array, k: mx.array, v: mx.array, gamma: mx.array, beta: mx.array, state: mx.array
) -> Arrays:
    """The delta rule is RWKV-7 with one key that reads, erases and writes."""
    dtype, sharing = q.dtype, v.shape[2] // k.shape[2]
    q, k, gamma, beta = (x.astype(mx.float32) for x in (q, k, gamma, beta))
    q, k = (mx.repeat(x, sharing, axis=2) if sharing > 1 else x for x in (q, k))
    gamma = mx.broadcast_to(gamma if gamma.ndim == 4 else gamma[..., None], k.shape)
    writer = beta[..., None] * k
    y, state = rwkv7_form(q, gamma, writer, v, -gamma * k, writer, state)
    return y.astype(dtype), state


def rwkv7_form(
    r: mx.array, w: mx.array, k: mx.array, v: mx.array, a: mx.array, b: mx.array, state: mx.array
) -> Arrays:
    batch, length, heads, width = v.shape
    size = k.shape[3]
    if not v.size or not size:
        return mx.zeros(v.shape, r.dtype), state
    chunk = min(_CHUNK, 1 << (length - 1).bit_length())

    def by_token(x: mx.array, filling: float = 0) -> mx.array:
        """As [batch·heads·tokens, 1, 1, channels], in whole chunks."""
        x = x.astype(mx.float32).swapaxes(1, 2)
        if length % chunk:
            x = mx.pad(x, [(0, 0), (0, 0), (0, -length % chunk), (0, 0)], constant_values=filling)
        return x.reshape(-1, 1, 1, x.shape[3])

    blocks = _single_tokens(by_token(r), by_token(w, 1), by_token(k), by_token(v), by_token(a), by_token(b))
    while blocks.reads.shape[1] < chunk:
        blocks = _merged(blocks)
    starts = _starts(blocks, state.flatten(0, 1))

    reads = blocks.reads.flatten(1, 2)
    found = exact_matmul(reads[..., :size], starts.swapaxes(1, 2)) + reads[..., size:]
    found = found.reshape(batch * heads, -1, 3, width)
    y = found[:, :length, 2].reshape(batch, heads, length, width).swapaxes(1, 2)

    start, writers, kept = (
        mx.unflatten(x, 0, (batch * heads, -1))[:, -1] for x in (starts, blocks.writes[1], blocks.kept[:, 0])
    )
    written = found[:, -chunk:, :2].flatten(1, 2)
    last = start * kept + exact_matmul(written.swapaxes(1, 2), writers)
    return y.astype(r.dtype), last.reshape(state.shape)


def _single_tokens(r: mx.array, w: mx.array, k: mx.array, v: mx.array, a: mx.array, b: mx.array) -> _Blocks:
    of_feedback = (r * b).sum(-1, keepdims=True)
    of_value = (r * k).sum(-1, keepdims=True)
    slopes = mx.concatenate([a, mx.zeros_like(a), r * w + of_feedback * a], axis=2)
    offsets = mx.concatenate([mx.zeros_like(v), v, of_value * v], axis=2)
    return _Blocks(mx.concatenate([slopes, offsets], axis=3), mx.concatenate([b, k], axis=2), w)


def _merged(blocks: _Blocks) -> _Blocks:
    """Half as many blocks, each twice as long."""
    earlier, later = (_Blocks(*(mx.unflatten(x, 0, (-1, 2))[:, i] for x in blocks)) for i in (0, 1))
    slopes, offsets = mx.split(later.reads, [later.kept.shape[3]], axis=3)
    values, keys = earlier.writes
    scores = exact_matmul(slopes.flatten(1, 2), keys.swapaxes(1, 2))
    from_writes = exact_matmul(scores, values).reshape(later.reads.shape)
    reads = mx.concatenate([slopes * earlier.kept, offsets], axis=3) + from_writes
    return _Blocks(
        mx.concatenate([earlier.reads, reads], axis=1),
        mx.concatenate([earlier.writers * later.kept, later.writers], axis=1),
        earlier.kept * later.kept,
    )


def _starts(chunks: _Blocks, state: mx.array) -> mx.array:
    """The state that enters each chunk, given the one [sequences, V, K] that enters each sequence."""
    sequences, _, size = state.shape
    if chunks.kept.shape[0] == sequences:
        return state
    values, keys, kept = (
        mx.unflatten(x, 0, (sequences, -1))[:, :-1] for x in (*chunks.writes, chunks.kept[:, 0])
    )
    factors, terms = mx.split(exact_matmul(values.swapaxes(2, 3), keys), [size], axis=2)
    channels = mx.arange(size)
    factors += mx.where(channels[:, None] == channels, kept, 0)

    def compose(earlier: Pair, later: Pair, _: int) -> Pair:
        return exact_matmul(earlier[0], later[0]), exact_matmul(earlier[1], later[0]) + later[1]

    # The first chunk's term takes in the state, so the terms come out as states.
    first = exact_matmul(state[:, None], factors[:, :1]) + terms[:, :1]
    terms = mx.concatenate([first, terms[:, 1:]], axis=1) if terms.shape[1] > 1 else first
    _, ends = scan(compose, (factors, terms), Along(1), in_pairs_above=1)
    return mx.concatenate([state[:, None], ends], axis=1).flatten(0, 1)
