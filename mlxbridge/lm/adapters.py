"""Applies the adapters that `mlx_lm.lora` trains."""

from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.utils import tree_unflatten

from mlxbridge.errors import MLXBridgeError

_FILES = ("adapter_config.json", "adapters.safetensors")


def check_adapter_folder(folder: Path) -> None:
    if not folder.is_dir():
        raise MLXBridgeError(f"the adapter's folder {folder} does not exist")
    if missing := [name for name in _FILES if not (folder / name).is_file()]:
        raise MLXBridgeError(f"{folder} is not what mlx_lm.lora writes: it has no {missing[0]}")


def fuse_adapters(model: Any) -> None:
    """Add each adapter to its layer's weight, which spares the package two products.

    The sum is held in float16 or better, since bfloat16 would round much of a small change away. Beside a
    quantised weight an adapter stays apart, for the same reason.
    """
    fused = []
    for path, module in model.named_modules():
        base = module.get("linear") or module.get("embedding")
        if "lora_a" not in module or "scales" in base:
            continue
        dtype = mx.float32 if base.weight.dtype == mx.float32 else mx.float16
        module.set_dtype(mx.float32)
        layer = module.fuse()
        layer.weight = layer.weight.astype(dtype)
        mx.eval(layer.parameters())
        module.clear()  # so that the old weight is freed before the next is made
        fused.append((path, layer))
    if fused:
        model.update_modules(tree_unflatten(fused))
    model.eval()
