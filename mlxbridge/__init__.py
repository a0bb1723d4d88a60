"""State-space and signal ops, portable Metal kernels and checked Core ML conversion for MLX."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

try:
    import mlx.core  # noqa: F401
except ImportError as error:
    _problem = (
        f"MLX has no working back end ({error}): "
        "run `pip install 'mlx[cpu]'`, with cuda12 or cuda13 in place of cpu for an NVIDIA GPU"
    )
    if sys.argv[0].endswith("/mlxbridge"):  # the command, which cannot import its main() to report this
        sys.exit(f"mlxbridge: error: {_problem}")
    raise ImportError(_problem, name=__name__) from None

if TYPE_CHECKING:
    from mlxbridge import features, ops, signal, ssm, streaming
    from mlxbridge.cache import KVCache
    from mlxbridge.diagnostics import status
    from mlxbridge.errors import ConversionError, KernelError, MLXBridgeError
    from mlxbridge.lm.patch import patch_mlx_lm
    from mlxbridge.msl import backend, metal_kernel, patch_metal_kernel
    from mlxbridge.noise import draw_noise, with_noise_input
    from mlxbridge.runtime import (
        Classifier,
        Example,
        Flexible,
        Image,
        Program,
        compile,
        convert,
        convert_functions,
        load,
        verify,
    )

__all__ = [
    "Classifier",
    "ConversionError",
    "Example",
    "Flexible",
    "Image",
    "KVCache",
    "KernelError",
    "MLXBridgeError",
    "Program",
    "backend",
    "compile",
    "convert",
    "convert_functions",
    "draw_noise",
    "features",
    "load",
    "metal_kernel",
    "ops",
    "patch_metal_kernel",
    "patch_mlx_lm",
    "signal",
    "ssm",
    "status",
    "streaming",
    "verify",
    "with_noise_input",
]

# Names load on first use, so that importing the package costs next to nothing.
_HOMES = {
    "cache": ("KVCache",),
    "diagnostics": ("status",),
    "errors": ("ConversionError", "KernelError", "MLXBridgeError"),
    "lm.patch": ("patch_mlx_lm",),
    "msl": ("backend", "metal_kernel", "patch_metal_kernel"),
    "noise": ("draw_noise", "with_noise_input"),
    "runtime": (
        "Classifier",
        "Example",
        "Flexible",
        "Image",
        "Program",
        "compile",
        "convert",
        "convert_functions",
        "load",
        "verify",
    ),
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    for home, names in _HOMES.items():
        if name in names:
            globals()[name] = getattr(import_module(f"{__name__}.{home}"), name)
            return globals()[name]
    return import_module(f"{__name__}.{name}")


def __dir__() -> list[str]:
    return __all__
