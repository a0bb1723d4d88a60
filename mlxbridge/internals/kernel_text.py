"""The MSL that MLX generates for a kernel, which it hands over during export even where there is no Metal."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx

from mlxbridge.internals.checks import assumption

# Kept from import, because `patch_metal_kernel` and graph capture replace it.
native_metal_kernel = mx.fast.metal_kernel

SMALLEST_DEVICE_INPUT = 8  # elements; a smaller input is `constant`


def kernel_text(launch: Callable[[], list[mx.array]]) -> str:
    """The whole source of the one Metal kernel that `launch` calls."""
    _check_text()
    return _exported_text(launch)


def _exported_text(launch: Callable[[], list[mx.array]]) -> str:
    events: list[dict[str, Any]] = []
    mx.export_function(events.append, lambda _: launch(), mx.array(0))
    return str(next(event for event in events if event.get("name") == "CustomKernel")["arguments"][1])


@assumption("the text that it generates and exports for a Metal kernel")
def _check_text() -> bool:
    header, body = "// header\n", "y[thread_position_in_grid.x] = large_shape[0];"
    kernel: Any = native_metal_kernel("probe", ["small", "large"], ["y"], body, header)
    sizes, one = (SMALLEST_DEVICE_INPUT - 1, SMALLEST_DEVICE_INPUT), (1, 1, 1)
    launch = {"output_shapes": [one], "output_dtypes": [mx.float32], "grid": one, "threadgroup": one}
    inputs = [mx.zeros(size, stream=mx.cpu) for size in sizes]
    text = _exported_text(lambda: kernel(inputs=inputs, template=[("N", 1)], **launch))
    parts = (
        "[[kernel]] void ",
        "const constant float* small [[buffer(0)]]",
        "const device float* large [[buffer(1)]]",
        "const constant int* large_shape [[buffer(2)]]",
        "device float* y [[buffer(3)]]",
        "[[thread_position_in_grid]]",
        body + "\n}\n\ntemplate [[host_name(",
    )
    return text.startswith(header) and all(part in text for part in parts)
