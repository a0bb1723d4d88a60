"""The Mamba-2 scan as kernel launches; custom_kernels/ssm/ssm_chunk.h gives the method."""

from collections.abc import Sequence
from dataclasses import dataclass

import mlx.core as mx

from mlxbridge.arrays import ceil_div
from mlxbridge.common.sums import long_sum
from mlxbridge.msl import Kernel, Target
from mlxbridge.op import Arrays
from mlxbridge.ssm.geometry import ENOUGH_GROUPS, THREADS, Output

_SCORES = Kernel("ssm/ssm_scores", inputs=("b", "c"), outputs=("scores",))
_STATES = Kernel(
    "ssm/ssm_states", inputs=("keys", "values", "dt", "a", "initial"), outputs=("starts", "last")
)
_CARRY = Kernel("ssm/ssm_carry", inputs=("added", "kept", "initial"), outputs=("starts", "last"))
_OUTPUTS = Kernel(
    "ssm/ssm_outputs",
    inputs=("queries", "values", "scores", "starts", "dt", "a", "d", "partner"),
    outputs=("out", "dots"),
)
_SCORES_GRAD = Kernel(
    "ssm/ssm_scores_grad", inputs=("x", "dy", "dt", "a", "teams", "groups"), outputs=("dscores",)
)
_QUERIES_GRAD = Kernel(
    "ssm/ssm_queries_grad", inputs=("keys", "partner", "dscores", "starts", "dt", "a"), outputs=("dqueries",)
)

# As in ssm_chunk.h and tile.h.
_CHUNK = 128
_TILE = 64
_TRIANGLE = 3
_TEAM_HEADS = 8
# Chunks that a group gets through in the time that one more launch takes.
_SHORT_WALK = 3
_UNUSED = ((1,), mx.float32)


def forward(
    target: Target,
    x: mx.array,
    b: mx.array,
    c: mx.array,
    dt: mx.array,
    state: mx.array,
    a: mx.array,
    d: mx.array,
    *,
    swapped: bool,
) -> Arrays:
    x, b, c, dt = map(mx.contiguous, (x, b, c, dt))
    scan = _Launcher(target, dt, a, d, swapped, *x.shape, *b.shape[2:])
    starts, last = scan.states(b, x, state, reverse=False)
    y, _ = scan.outputs(c, x, scan.scores(b, c), starts, None, reverse=False)
    return y, last


def backward(
    target: Target, operands: Arrays, cotangents: Arrays, outputs: Arrays, *, swapped: bool
) -> Arrays:
    x, b, c, dt, state, a, d = map(mx.contiguous, operands)
    dy, dlast = map(mx.contiguous, cotangents)
    scan = _Launcher(target, dt, a, d, swapped, *x.shape, *b.shape[2:])
    scores, dscores = scan.scores(b, c), scan.scores_grad(x, dy)
    starts, _ = scan.states(b, x, state, reverse=False)
    dends, dstate = scan.states(c, dy, dlast, reverse=True)
    received = scan.outputs(c, x, scores, starts, dy, reverse=False)[1].sum(3)[..., 0]
    dx, dots = scan.outputs(b, dy, scores, dends, x, reverse=True)
    sent, own, skip = mx.moveaxis(dots.sum(3), -1, 0)

    # A step's decay scales all that passes it. At a chunk's first step that is the starting state;
    # each token then adds what it sends to later ones, and removes what it receives from earlier ones.
    passing = _inner(state, dstate)[:, None]
    if scan.chunks > 1:
        passing = mx.concatenate([passing, _inner(starts[:, 1:], dends[:, :-1])], axis=1)
    changes = mx.pad(dt * sent - received, [(0, 0), (0, -scan.length % _CHUNK), (0, 0)])
    changes = mx.cumsum(mx.unflatten(changes, 1, (-1, _CHUNK)), axis=2, inclusive=False)
    dexponent = (passing[:, :, None] + changes).flatten(1, 2)[:, : scan.length]
    return (
        dx,
        scan.queries_grad(c, x, dscores, dends, reverse=True),
        scan.queries_grad(b, dy, dscores, starts, reverse=False),
        a * dexponent + sent + own,
        dstate,
        long_sum((dt * dexponent).flatten(0, 1), 0),
        long_sum(skip.flatten(0, 1), 0),
    )


def _inner(state: mx.array, dstate: mx.array) -> mx.array:
    return (state * dstate).sum(-1).sum(-1)


@dataclass
class _Launcher:
    """The kernels, bound to one call's sizes and decays."""

    target: Target
    dt: mx.array
    a: mx.array
    d: mx.array
    swapped: bool
    batch: int
    length: int
    heads: int
    width: int
    groups: int
    size: int

    @property
    def chunks(self) -> int:
        return ceil_div(self.length, _CHUNK)

    @property
    def teams(self) -> int:
        return self.groups * ceil_div(self.heads // self.groups, _TEAM_HEADS)

    def scores(self, b: mx.array, c: mx.array) -> mx.array:
        return self._triangles(_SCORES, [b, c], self.groups)

    def scores_grad(self, x: mx.array, dy: mx.array) -> mx.array:
        return self._triangles(_SCORES_GRAD, [x, dy, self.dt, self.a, self.teams, self.groups], self.teams)

    def states(self, keys: mx.array, values: mx.array, initial: mx.array, *, reverse: bool) -> Arrays:
        """The state entering each chunk, and the one leaving the last."""
        starts = ((self.batch, self.chunks, self.heads, self.size, self.width), mx.float32)
        last, flags = (initial.shape, mx.float32), {"REVERSE": reverse, "SWAPPED": self.swapped}
        inputs = [keys, values, self.dt, self.a, initial]
        tiles = ceil_div(self.size, _TILE) * ceil_div(self.width, _TILE)
        few = self.target != "cpu" and tiles * self.heads * self.batch < ENOUGH_GROUPS
        if not few or self.chunks <= _SHORT_WALK:
            return self._launch(
                _STATES, inputs, [starts, last], (tiles, self.heads, self.batch), APART=False, **flags
            )
        outputs = [starts, ((self.batch, self.chunks, self.heads), mx.float32)]
        apart = self._launch(
            _STATES, inputs, outputs, (tiles, self.heads, self.batch * self.chunks), APART=True, **flags
        )
        groups = (ceil_div(self.size * self.width, THREADS), self.heads, self.batch)
        return self._launch(_CARRY, [*apart, initial], [starts, last], groups, **flags)

    def outputs(
        self,
        queries: mx.array,
        values: mx.array,
        scores: mx.array,
        starts: mx.array,
        partner: mx.array | None,
        *,
        reverse: bool,
    ) -> Arrays:
        """The scan's outputs, and three products with `partner` as [batch, L, H, tile of P, 3]."""
        tiles, dotted = ceil_div(self.width, _TILE), partner is not None
        return self._launch(
            _OUTPUTS,
            [
                queries,
                values,
                scores,
                starts,
                self.dt,
                self.a,
                self.d,
                values if partner is None else partner,
            ],
            [
                (values.shape, values.dtype) if reverse or not dotted else _UNUSED,
                ((*self.dt.shape, tiles, 3), mx.float32) if dotted else _UNUSED,
            ],
            (self.heads * tiles, ceil_div(self.length, _TILE), self.batch),
            REVERSE=reverse,
            DOTS=dotted,
        )

    def queries_grad(
        self, keys: mx.array, partner: mx.array, dscores: mx.array, starts: mx.array, *, reverse: bool
    ) -> mx.array:
        (shares,) = self._launch(
            _QUERIES_GRAD,
            [keys, partner, dscores, starts, self.dt, self.a],
            [((self.batch, self.length, self.groups, self.teams // self.groups, self.size), mx.float32)],
            (self.teams * ceil_div(self.size, _TILE), ceil_div(self.length, _TILE), self.batch),
            REVERSE=reverse,
        )
        return shares.sum(3)

    def _triangles(self, kernel: Kernel, inputs: Sequence[mx.array | int], count: int) -> mx.array:
        shape = (self.batch, self.chunks, count, _CHUNK, _CHUNK)
        return self._launch(
            kernel, inputs, [(shape, mx.float32)], (count * _TRIANGLE, self.chunks, self.batch)
        )[0]

    def _launch(
        self,
        kernel: Kernel,
        inputs: Sequence[mx.array | int],
        outputs: Sequence[Output],
        groups: tuple[int, int, int],
        **flags: bool,
    ) -> Arrays:
        sizes = {"H": self.heads, "P": self.width, "G": self.groups, "N": self.size}
        return tuple(
            kernel(
                self.target,
                inputs,
                outputs,
                groups=groups,
                threads=THREADS,
                template=flags,
                sizes=sizes,
            )
        )
