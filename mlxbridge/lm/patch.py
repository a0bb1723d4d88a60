"""Makes mlx-lm's state-space models run on mlxbridge's kernels."""

import ast
import hashlib
import inspect
import textwrap
import threading
from collections.abc import Callable
from contextlib import ExitStack
from importlib import import_module, metadata
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn

from mlxbridge import ssm
from mlxbridge.errors import MLXBridgeError
from mlxbridge.internals.patching import Replacement, patch
from mlxbridge.lm.loading import mlx_lm_module
from mlxbridge.ssm.arguments import masked


def patch_mlx_lm() -> ExitStack:
    """Switch mlx-lm's Mamba-1 and Mamba-2 layers to `mlxbridge.ssm`, in models already loaded too.

    It covers mamba, jamba, mamba2, falcon_h1, granitemoehybrid, nemotron_h and plamo2, and takes
    effect at once for the whole process. Used as a context manager, it is undone on exit.

    Raises:
        MLXBridgeError: mlx-lm is missing, or its code is not the code that the replacements were
            written for. Nothing has been changed.
    """
    with _lock:
        pending = [(_owner(swap.owner), swap) for swap in _SWAPS]
        pending = [
            (owner, swap) for owner, swap in pending if getattr(owner, swap.name, None) is not swap.ours
        ]
        strangers = [
            f"{swap.owner}.{name}"
            for owner, swap in pending
            for name, digest in swap.expected.items()
            if fingerprint(getattr(owner, name, None)) != digest
        ]
        if strangers:
            raise MLXBridgeError(
                f"mlx-lm {metadata.version('mlx-lm')} was not patched, because its code differs from that of "
                f"mlx-lm {_WRITTEN_FOR} in: {', '.join(strangers)}"
            )
        return patch(Replacement(owner, swap.name, swap.ours) for owner, swap in pending)


def fingerprint(function: Any) -> str | None:
    """A digest of a function's code that ignores comments and layout; None if it has no source."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function.__code__)))
    except (AttributeError, OSError, SyntaxError, TypeError):
        return None
    return hashlib.sha256(ast.unparse(tree).encode()).hexdigest()[:12]


def _owner(path: str) -> Any:
    """The module or class at `path` under mlx_lm.models, or None."""
    module, _, name = path.partition(".")
    mlx_lm_module("models")  # a missing mlx-lm is another error than a missing model
    try:
        found = import_module(f"mlx_lm.models.{module}")
    except ImportError:
        return None
    return getattr(found, name, None) if name else found


def _convolve(conv: nn.Conv1d, x: mx.array, state: mx.array | None) -> tuple[mx.array, mx.array]:
    dtype = mx.result_type(x, conv.weight, x if state is None else state)
    return ssm.causal_conv1d(x.astype(dtype), conv.weight, conv.get("bias"), state, "silu")


def _mamba2_conv(self: Any, conv_input: mx.array, cache: Any, mask: mx.array | None) -> mx.array:
    x = conv_input if mask is None else masked(mask, conv_input)
    before = None if cache is None else cache[0]
    y, state = _convolve(self.conv1d, x, before)
    if cache is None:
        return y
    if cache.lengths is not None:
        # Each sequence's state ends at its own last token, not at the padding.
        inputs = mx.concatenate([mx.zeros_like(state) if before is None else before, x], axis=1)
        kept = mx.clip(cache.lengths, 0, x.shape[1])[:, None] + mx.arange(state.shape[1])
        state = mx.take_along_axis(inputs, kept[..., None], axis=1)
    cache[0] = state
    return y


def _mamba1(
    layer: Any,
    x: mx.array,
    conv_state: mx.array | None,
    state: mx.array | None,
    norms: list[Callable[[mx.array], mx.array]],
) -> tuple[mx.array, tuple[mx.array, mx.array]]:
    """A Mamba-1 mixer. `norms` are applied to dt, b and c, if there are any."""
    from mlx_lm.models.activations import swiglu

    x, gate = mx.split(layer.in_proj(x), 2, axis=-1)
    x, conv_state = _convolve(layer.conv1d, x, conv_state)
    rank = layer.time_step_rank
    parts = mx.split(layer.x_proj(x), [rank, rank + layer.ssm_state_size], axis=-1)
    dt, b, c = [norm(part) for norm, part in zip(norms, parts, strict=True)] if norms else parts
    x = x.astype(mx.result_type(x, layer.A_log, layer.D))
    a = -mx.exp(layer.A_log.astype(mx.float32))
    y, state = ssm.selective_scan(x, nn.softplus(layer.dt_proj(dt)), a, b, c, layer.D, state)
    return layer.out_proj(swiglu(gate, y)), (conv_state, state)


def _mamba_sequence(self: Any, x: mx.array, conv_cache: Any, state_cache: Any) -> Any:
    norms = [lambda part: mx.fast.rms_norm(part, None, self.args.mixer_rms_eps)] * 3
    return _mamba1(self, x, conv_cache, state_cache, norms if self.use_bcdt_rms else [])


def _jamba_sequence(self: Any, x: mx.array, conv_state: Any, ssm_state: Any) -> Any:
    return _mamba1(self, x, conv_state, ssm_state, [self.dt_layernorm, self.b_layernorm, self.c_layernorm])


class _Swap(NamedTuple):
    owner: str
    name: str
    ours: Callable[..., Any]
    # The owner's functions whose work `ours` takes over, with their fingerprints.
    expected: dict[str, str]


_lock = threading.Lock()

_WRITTEN_FOR = "0.32.2"
_UPDATE = {"ssm_update": "638188056f99"}
_SWAPS = [
    _Swap("ssm", "ssm_update", ssm.ssm_update, {**_UPDATE, "ssm_attn": "a69d74d5bf03"}),
    *(
        _Swap(model, "ssm_update", ssm.ssm_update, _UPDATE)
        for model in ("mamba2", "falcon_h1", "granitemoehybrid", "nemotron_h", "plamo2")
    ),
    *(
        _Swap(mixer, "_conv", _mamba2_conv, {"_conv": "054333d881ac"})
        for mixer in (
            "mamba2.Mamba2Block",
            "falcon_h1.FalconH1Mixer",
            "granitemoehybrid.GraniteMoeHybridMamba2Mixer",
            "nemotron_h.NemotronHMamba2Mixer",
        )
    ),
    _Swap("plamo2.Mamba", "_conv", _mamba2_conv, {"_conv": "29f249171d82"}),
    _Swap(
        "mamba.MambaBlock",
        "_process_sequence",
        _mamba_sequence,
        {"_process_sequence": "4cdafb9c635c", "ssm_step": "e8ca9164095b"},
    ),
    _Swap(
        "jamba.JambaMambaMixer",
        "_process_sequence",
        _jamba_sequence,
        {"_process_sequence": "40f366b77eed", "ssm_step": "813549c2cacf"},
    ),
]
