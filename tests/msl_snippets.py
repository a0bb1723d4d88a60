"""A one-line way to run a piece of MSL in a test."""

import mlx.core as mx
import numpy as np

import mlxbridge


def run(
    source, shape=32, dtype=mx.float32, *, grid=32, group=32, header="", call=None, options=None, **inputs
):
    """The kernel's one output, `out`. `i` is the thread's x position, and takes no line of its own."""
    source = "uint i = thread_position_in_grid.x; " + source
    kernel = mlxbridge.metal_kernel("test", list(inputs), ["out"], source, header, **(options or {}))
    (out,) = kernel(
        inputs=[mx.array(x) if isinstance(x, np.ndarray) else x for x in inputs.values()],
        output_shapes=[np.atleast_1d(shape).tolist()],
        output_dtypes=[dtype],
        grid=(grid, 1, 1) if isinstance(grid, int) else grid,
        threadgroup=(group, 1, 1) if isinstance(group, int) else group,
        **(call or {}),
    )
    return out


def columns(expressions, count=32, dtype=mx.float32, prelude="", **arguments):
    """Each expression's value in each of `count` threads, from a single kernel."""
    stores = "".join(f"out[{k * count} + i] = {expression};\n" for k, expression in enumerate(expressions))
    out = run(f"{prelude}\n{stores}", (len(expressions), count), dtype, grid=count, **arguments)
    return dict(zip(expressions, np.array(out), strict=True))
