"""Launches of the chunked scans' kernels. custom_kernels/ssm/chunk.h gives the method and the names."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cache, cached_property
from itertools import pairwise
from typing import NamedTuple

import mlx.core as mx

from mlxbridge.arrays import ceil_div
from mlxbridge.msl import CannotLaunch, Kernel, Target
from mlxbridge.msl.nvrtc import architecture
from mlxbridge.op import Arrays
from mlxbridge.ssm.geometry import SIMD_WIDTH, THREADS, Output, pack_width

_SCORES = Kernel(
    "ssm/chunk_scores",
    inputs=("queries", "keys", "probes", "feedback_keys", "gates"),
    outputs=("vectors", "scores", "kept"),
)
_SOLVE = Kernel(
    "ssm/chunk_solve", inputs=("scores", "values", "gates", "strengths", "skips"), outputs=("mixers",)
)
_WALK = Kernel(
    "ssm/chunk_walk",
    inputs=("vectors", "mixers", "kept", "values", "initial"),
    outputs=("outputs", "last", "saved_states", "saved_writes"),
)
_GRAD = Kernel(
    "ssm/chunk_grad",
    inputs=(*_SCORES.inputs, "vectors", "mixers", "kept", "scores", "starts", "values", "dends", "dreads"),
    outputs=("dqueries", "dkeys", "dprobes", "dfeedback_keys", "dgates", "dscalars"),
)
_TOKEN_WALK = Kernel(
    "ssm/token_walk", inputs=(*_SCORES.inputs, "strengths", "values", "initial"), outputs=("outputs", "last")
)
_TOKEN_GRAD = Kernel(
    "ssm/token_grad",
    inputs=(*_TOKEN_WALK.inputs, "doutputs", "dlast"),
    outputs=("dvalues", "dinitial", "shares"),
)

# As in the kernels' headers.
_TILE = 16
_TILE_SIZE = _TILE * _TILE
_SEGMENT = 4
_MIXER_SCALARS = 72

# A thread keeps its share of a row of the state in registers, and the code is unrolled over it.
_LARGEST_KEY = 512
_SOLVED_HEADS = THREADS // _TILE
_TOKEN_ROWS = 4
_TOKEN_GRAD_ROWS = 16
# Large enough that Metal does not make it `constant`.
_UNUSED = ((8,), mx.float32)
_ENOUGH_TEAMS = 1024
_SMALLEST_TEAM = 4
# With fewer SIMD groups than this, smaller threadgroups spread a walk over more of the GPU.
_FULL_WALK = 1024


class Kind(IntEnum):
    MAMBA2 = 0
    DELTA = 1
    RWKV7 = 2


class Gradients(NamedTuple):
    """Of a `Recurrence`'s arrays and its initial state. Those that its kind lacks hold nothing of use.

    For MAMBA2, `gates` and `skips` are [batch, L, H]: the gradient of a·dt, and each token's share of d's.
    """

    queries: mx.array
    keys: mx.array
    values: mx.array
    gates: mx.array
    strengths: mx.array
    probes: mx.array
    feedback_keys: mx.array
    skips: mx.array
    state: mx.array


@cache
def _has_tensor_cores() -> bool:
    """NVIDIA's GPUs before Ampere would take minutes to compile Metal's product, and run it slowly."""
    return int(architecture().removeprefix("sm_")) >= 80


@dataclass
class Recurrence:
    """One call's arrays. For an array that a kind lacks, any other stands in.

    Attributes:
        queries, keys, probes, feedback_keys: [batch, L, key heads, key size].
        values: [batch, L, H, value size].
        gates: [batch, L, H] or [batch, L, H, key size]; for MAMBA2, each head's a.
        strengths: [batch, L, H].
        skips: [H].
        keys_first: The state is [batch, H, key size, value size], instead of the other way round.
    """

    target: Target
    kind: Kind
    queries: mx.array
    keys: mx.array
    values: mx.array
    gates: mx.array
    strengths: mx.array
    probes: mx.array
    feedback_keys: mx.array
    skips: mx.array
    keys_first: bool = False

    def __post_init__(self) -> None:
        self.batch, self.length, self.heads, self.width = self.values.shape
        self.key_heads, self.size = self.keys.shape[2:]
        if self.size > _LARGEST_KEY:
            raise CannotLaunch(f"the kernels take keys of at most {_LARGEST_KEY} channels")
        self.per_channel = self.gates.ndim == 4
        self.readers = 1 if self.kind == Kind.MAMBA2 else 2
        self.writers = 2 if self.kind == Kind.RWKV7 else 1
        self.row_tiles = ceil_div(self.width, _TILE)
        # Key channels that a SIMD group takes at once.
        self.block = _TILE if self.target == "cpu" else SIMD_WIDTH
        self.key_tiles = ceil_div(self.size, self.block) * self.block // _TILE
        self.rule = {"KIND": int(self.kind), "PER_CHANNEL": self.per_channel, "KEY_TILES": self.key_tiles}

    @cached_property
    def packed_dtype(self) -> mx.Dtype:
        """Float16 is not packed as it is, since a state or a gradient may be beyond its range."""
        factors = *self._key_vectors, self.values
        narrow = self.target != "cpu" and all(x.dtype == mx.bfloat16 for x in factors)
        return mx.bfloat16 if narrow else mx.float32

    @property
    def _key_vectors(self) -> Arrays:
        return self.queries, self.keys, self.probes, self.feedback_keys

    def by_tokens(self, state: mx.array, dtype: mx.Dtype) -> Arrays:
        """The outputs and the last state, from one launch that suits a few tokens. Not for MAMBA2."""
        rows = _TOKEN_ROWS * (1 if self.target == "cpu" else THREADS // SIMD_WIDTH)
        return tuple(
            _TOKEN_WALK(
                self.target,
                [*self._key_vectors, self.gates, self.strengths, self.values, state],
                [(self.values.shape, dtype), (state.shape, mx.float32)],
                groups=(ceil_div(self.width, rows), self.heads, self.batch),
                threads=THREADS,
                template={"Output": dtype, **self._token_rule, "ROWS": _TOKEN_ROWS},
                sizes={"DK": self.size},
            )
        )

    def token_gradients(self, state: mx.array, dy: mx.array, dlast: mx.array) -> Gradients:
        """As `gradients`, for a single token. Not for MAMBA2."""
        rows = _TOKEN_GRAD_ROWS * (8 if self.target == "cpu" else 1)
        blocks = ceil_div(self.width, rows)
        shapes = self.values.shape, state.shape, (5, self.batch, 1, self.heads, blocks, self.size)
        dvalues, dstate, shares = _TOKEN_GRAD(
            self.target,
            [*self._key_vectors, self.gates, self.strengths, self.values, state, dy, dlast],
            [(shape, mx.float32) for shape in shapes],
            groups=(blocks, self.heads, self.batch),
            threads=SIMD_WIDTH,
            template={**self._token_rule, "ROWS": rows},
            sizes={"DK": self.size},
        )
        by_head = shares.sum(4)
        dqueries, dkeys, _, dprobes, dfeedback_keys = mx.unflatten(by_head, 3, (self.key_heads, -1)).sum(4)
        dgates = by_head[2] if self.per_channel else by_head[2].sum(3)
        dstrengths = by_head[3].sum(3)
        return Gradients(dqueries, dkeys, dvalues, dgates, dstrengths, dprobes, dfeedback_keys, dkeys, dstate)

    @property
    def _token_rule(self) -> dict[str, int]:
        return {
            "RWKV7": self.kind == Kind.RWKV7,
            "PER_CHANNEL": self.per_channel,
            "KEY_TILES": self.key_tiles,
            "WIDTH": pack_width(self.target),
        }

    def by_chunks(self, state: mx.array, dtype: mx.Dtype) -> Arrays:
        """The outputs and the last state."""
        records = self._records(ceil_div(self.length, _TILE))
        return self._walk(records, self.values, state, (self.values.shape, dtype))[:2]

    def gradients(self, state: mx.array, dy: mx.array, dlast: mx.array) -> Gradients:
        segments = ceil_div(self.length, _SEGMENT * _TILE)
        records = self._records(segments * _SEGMENT)
        _, _, *forwards = self._walk(records, self.values, state, _UNUSED, save=True)
        dvalues, dstate, *backwards = self._walk(
            records, dy, dlast, (dy.shape, self.values.dtype), save=True, reverse=True
        )

        blocks = self.key_tiles * _TILE // self.block
        teams = self._teams(self.batch * segments * blocks)
        shares = (self.batch, self.length, teams, self.size)
        dvectors: list[Output] = [
            (shares, x.dtype if teams == self.key_heads else mx.float32) for x in self._key_vectors
        ]
        if self.kind != Kind.RWKV7:
            dvectors[2:] = _UNUSED, _UNUSED
        dqueries, dkeys, dprobes, dfeedback_keys, dgates, dscalars = _GRAD(
            self.target,
            [*self._key_vectors, self.gates, *records, *forwards, *backwards],
            [
                *dvectors,
                (self.gates.shape, self.gates.dtype) if self.per_channel else _UNUSED,
                ((self.batch, segments * _SEGMENT, self.heads, blocks, 3, _TILE), mx.float32),
            ],
            groups=(teams * blocks * (_SEGMENT if self.target == "cpu" else 1), segments, self.batch),
            threads=_SEGMENT * SIMD_WIDTH,
            template={**self.rule, "Packed": self.packed_dtype, "WIDTH": pack_width(self.target)},
            sizes={"H": self.heads, "HK": self.key_heads, "DK": self.size, "TEAMS": teams},
        )
        if teams > self.key_heads:
            dqueries, dkeys = (mx.unflatten(x, 2, (self.key_heads, -1)).sum(3) for x in (dqueries, dkeys))
        by_token = dscalars.sum(3).transpose(3, 0, 1, 4, 2).flatten(2, 3)[:, :, : self.length]
        dhead_gates, dstrengths, dskips = by_token
        dgates = dgates if self.per_channel else dhead_gates
        return Gradients(
            dqueries, dkeys, dvalues, dgates, dstrengths, dprobes, dfeedback_keys, dskips, dstate
        )

    def _teams(self, groups_per_team: int) -> int:
        """Into how many teams the heads divide. Each team writes its own share of the keys' gradients."""
        sharing = self.heads // self.key_heads
        sizes = [size for size in range(sharing, 0, -1) if sharing % size == 0]
        for size, smaller in pairwise(sizes):
            enough = self.target == "cpu" or self.heads // size * groups_per_team >= _ENOUGH_TEAMS
            if enough or smaller < _SMALLEST_TEAM:
                return self.heads // size
        return self.heads

    def _records(self, chunks: int) -> Arrays:
        """Each chunk's packed vectors, mixers, decays per channel, and scores."""
        if self.target == "cuda" and not _has_tensor_cores():
            raise CannotLaunch("the kernels need the tensor cores of Ampere or later")
        pairs = self.readers * self.writers
        if self.per_channel:
            heads, vectors = self.heads, self.readers + self.writers
        else:
            heads, vectors = self.key_heads, 2
        lead = self.batch, heads, chunks
        packed, scores, kept = _SCORES(
            self.target,
            [*self._key_vectors, self.gates],
            [
                ((*lead, vectors * self.key_tiles * _TILE_SIZE), self.packed_dtype),
                ((*lead, pairs * _TILE_SIZE), mx.float32),
                ((*lead, self.key_tiles * _TILE), mx.float32) if self.per_channel else _UNUSED,
            ],
            groups=(heads, chunks, self.batch),
            threads=SIMD_WIDTH,
            template={**self.rule, "WIDTH": pack_width(self.target)},
            sizes={"H": heads, "HK": self.key_heads, "DK": self.size},
        )
        (mixers,) = _SOLVE(
            self.target,
            [scores, self.values, self.gates, self.strengths, self.skips],
            [((self.batch, self.heads, chunks, pairs * _TILE_SIZE + _MIXER_SCALARS), mx.float32)],
            groups=(ceil_div(self.heads, _SOLVED_HEADS), chunks, self.batch),
            threads=THREADS,
            template={**self.rule, "KEY_TILES": 1, "HEADS_PER_GROUP": _SOLVED_HEADS},
        )
        return packed, mixers, kept, scores

    def _walk(
        self,
        records: Sequence[mx.array],
        values: mx.array,
        initial: mx.array,
        output: Output,
        *,
        save: bool = False,
        reverse: bool = False,
    ) -> Arrays:
        saved: list[Output] = [_UNUSED, _UNUSED]
        if save:
            lead = self.batch, records[0].shape[2] // _SEGMENT, self.heads, self.row_tiles
            writes = _SEGMENT * (self.readers if reverse else self.writers)
            saved = [((*lead, tiles * _TILE_SIZE), self.packed_dtype) for tiles in (self.key_tiles, writes)]
        on_gpu = 4 if self.batch * self.heads * self.row_tiles >= _FULL_WALK else 2
        tiles_per_group = 1 if self.target == "cpu" else min(on_gpu, self.row_tiles)
        last = _UNUSED if output is _UNUSED else (initial.shape, mx.float32)
        return tuple(
            _WALK(
                self.target,
                [*records[:3], values, initial],
                [output, last, *saved],
                groups=(ceil_div(self.row_tiles, tiles_per_group), self.heads, self.batch),
                threads=tiles_per_group * SIMD_WIDTH,
                template={
                    **self.rule,
                    "Packed": self.packed_dtype,
                    "Value": values.dtype,
                    "KEYS_FIRST": self.keys_first,
                    "SAVE": save,
                    "REVERSE": reverse,
                },
                sizes={"H": self.heads, "DK": self.size, "DV": self.width},
            )
        )
