"""One radix-2 stage of an FFT, with learnable twiddles."""

from __future__ import annotations

import math
from operator import index

import mlx.core as mx

from mlxbridge.arrays import ArrayLike, as_float, ceil_div
from mlxbridge.common.entry import entry_point
from mlxbridge.common.sums import long_sum
from mlxbridge.msl import Kernel, Target
from mlxbridge.op import Arrays, Op, Operands

_KERNEL = Kernel("ops/fft_butterfly_stage", inputs=("z", "gate", "rev", "tw_re", "tw_im"), outputs=("out",))
_GRAD = Kernel("ops/fft_butterfly_grad", inputs=(*_KERNEL.inputs, "cotangent"), outputs=("dz", "dtwiddles"))
_ROWS_PER_SHARE = 16


@entry_point("z", "gate", "rev", "tw_re", "tw_im", float32=False)
def fft_butterfly_stage(
    z: ArrayLike, gate: ArrayLike, rev: ArrayLike, tw_re: ArrayLike, tw_im: ArrayLike, stage: int
) -> mx.array:
    """Apply n / 2 butterflies to each row of n complex values. There is no bit reversal.

    With s = 2**stage, butterfly j pairs i = 2s (j // s) + j % s with k = i + s, and with
    t = tw[j] z[k] it replaces (z[i], z[k]) by (z[i] + t, z[i] - t).

    Args:
        z: `[..., 2n]`, real and imaginary parts interleaved.
        gate: `[n / 2]`. Where it is 0, both values pass unchanged.
        rev: `[n / 2]`. Where it is at least 0.5, the two results are swapped.
        tw_re: `[n / 2]`, the real parts of the twiddles.
        tw_im: `[n / 2]`, their imaginary parts.
        stage: Any for which 2s divides n.

    Returns:
        An array in the shape and dtype of `z`. Gradients reach `z` and the twiddles.

    >>> ops.fft_butterfly_stage([1, 0, 2, 0], gate=[1], rev=[0], tw_re=[1], tw_im=[0], stage=0).tolist()
    [3.0, 0.0, -1.0, 0.0]
    """
    z = as_float(z, "z")
    stage = index(stage)
    length = z.shape[-1] if z.ndim else 0
    if not length or length % 4:
        raise ValueError(f"z must be [..., 2n] with n even and positive, got shape {z.shape}")
    if not 0 <= stage < 31 or length % (4 << stage):
        raise ValueError(f"stage {stage} does not fit n = {length // 2}: 2**(stage + 1) must divide n")
    tables = []
    for name, value in (("gate", gate), ("rev", rev), ("tw_re", tw_re), ("tw_im", tw_im)):
        table = as_float(value, name)
        if table.shape != (length // 4,):
            raise ValueError(f"{name} must have shape ({length // 4},), one per butterfly, got {table.shape}")
        tables.append(table)
    (out,) = _STAGE(z.reshape(math.prod(z.shape[:-1]), length), *tables, stage=stage)
    return out.reshape(z.shape)


def _portable(
    z: mx.array, gate: mx.array, rev: mx.array, tw_re: mx.array, tw_im: mx.array, stage: int
) -> tuple[mx.array]:
    runs = (gate.size >> stage, 1, 1 << stage, 1)
    is_open = (gate != 0).reshape(runs)
    # A closed butterfly's twiddle is zeroed, so that a NaN there cannot reach the gradient of z.
    re, im = (
        mx.where(is_open, mx.where(rev >= 0.5, -part, part).reshape(runs), 0).astype(mx.float32)
        for part in (tw_re, tw_im)
    )
    pairs = z.astype(mx.float32).reshape(len(z), runs[0], 2, runs[2], 2)
    u, v = mx.split(pairs, 2, axis=2)
    v_re, v_im = mx.split(v, 2, axis=-1)
    t = mx.concatenate([re * v_re - im * v_im, re * v_im + im * v_re], axis=-1)
    out = mx.where(is_open, mx.concatenate([u + t, u - t], axis=2), pairs)
    return (out.reshape(z.shape).astype(z.dtype),)


def _over_butterflies(
    kernel: Kernel,
    target: Target,
    inputs: Arrays,
    stage: int,
    rows: int,
    *more: tuple[tuple[int, ...], mx.Dtype],
) -> Arrays:
    z = inputs[0]
    threads, each = (1, 1024) if target == "cpu" else (256, 1)
    outputs = kernel(
        target,
        inputs,
        ((z.shape, z.dtype), *more),
        groups=(ceil_div(inputs[1].size, threads * each) * ceil_div(len(z), rows), 1, 1),
        threads=threads,
        template={"STAGE": stage, "EACH": each, "ROWS": rows},
    )
    return tuple(outputs)


def _launch(target: Target, *operands: mx.array, stage: int) -> Arrays:
    return _over_butterflies(_KERNEL, target, operands, stage, 4)


def _backward(
    target: Target, operands: Arrays, cotangents: Arrays, outputs: Arrays, *, stage: int
) -> Operands:
    shares = (ceil_div(len(operands[0]), _ROWS_PER_SHARE), 2, operands[1].size), mx.float32
    dz, dtwiddles = _over_butterflies(_GRAD, target, (*operands, *cotangents), stage, _ROWS_PER_SHARE, shares)
    return dz, None, None, *long_sum(dtwiddles, axis=0)


_STAGE = Op("fft_butterfly_stage", _portable, _launch, _backward, batched=(0,), replay=True)
