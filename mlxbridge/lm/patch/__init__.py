"""Makes mlx-lm's recurrent models run on mlxbridge's kernels."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib import metadata

import mlx.nn as nn

from mlxbridge.errors import MLXBridgeError
from mlxbridge.lm.loading import mlx_lm_module
from mlxbridge.lm.patch.swap import Swap
from mlxbridge.lm.patch.table import MODELS, WRITTEN_FOR

__all__ = ["MlxLmPatch", "patch_mlx_lm", "patched_in_this_thread"]


class MlxLmPatch(ExitStack):
    """What `patch_mlx_lm` did. It prints as a report, and `close()` or the end of a `with` block undoes it.

    Attributes:
        covered: The model types whose recurrences and convolutions were all replaced.
        left: For each other model type, the functions that stay mlx-lm's, because their code is not the
            code that the replacements were written for.
    """

    def __init__(self, left: Mapping[str, tuple[str, ...]]) -> None:
        super().__init__()
        self.covered = tuple(model for model in MODELS if model not in left)
        self.left = dict(left)

    def __repr__(self) -> str:
        covered = f"Patched in mlx-lm: {', '.join(self.covered) or 'nothing'}."
        return f"{covered}\n{_what_was_left(self.left)}" if self.left else covered


def patch_mlx_lm() -> MlxLmPatch:
    """Switch mlx-lm's recurrences and short convolutions to `mlxbridge.ssm`, in models already loaded too.

    It covers Mamba-1, Mamba-2, the gated delta rule, Kimi's delta attention, RWKV-7, lightning attention and
    the RG-LRU, and takes effect at once in every thread. A function whose code differs from that in the
    release of mlx-lm that mlxbridge knows is left as it is, with a warning.

    Returns:
        The models that were covered and those that were left. Its `close()`, or the end of a `with` block,
        undoes the patch.

    Raises:
        MLXBridgeError: mlx-lm is not installed.

    >>> with patch_mlx_lm() as patch:
    ...     "qwen3_5" in patch.covered
    True
    """
    mlx_lm_module("models")
    strangers = {swap: swap.strangers() for swaps in MODELS.values() for swap in swaps}
    left = _left(MODELS, strangers)
    if left:
        warnings.warn(_what_was_left(left), stacklevel=2)
    patch = MlxLmPatch(left)
    with ExitStack() as undo:
        for swap, names in strangers.items():
            if not names:
                undo.enter_context(swap.everywhere())
        patch.push(undo.pop_all())
    return patch


@contextmanager
def patched_in_this_thread(model: nn.Module) -> Iterator[None]:
    """Run `model` on `mlxbridge.ssm` in the calling thread alone, so that its trace does not grow per token.

    Raises:
        MLXBridgeError: One of the model's functions cannot be replaced. Nothing has been changed.
    """
    homes = {cls.__module__ for module in model.modules() for cls in type(module).__mro__}
    needed = {name: swaps for name, swaps in MODELS.items() if f"mlx_lm.models.{name}" in homes}
    strangers = {swap: swap.strangers() for swaps in needed.values() for swap in swaps}
    if left := _left(needed, strangers):
        raise MLXBridgeError(_what_was_left(left))
    with ExitStack() as undo:
        for swap in strangers:
            undo.enter_context(swap.in_this_thread())
        yield


def _left(
    models: Mapping[str, tuple[Swap, ...]], strangers: Mapping[Swap, list[str]]
) -> dict[str, tuple[str, ...]]:
    names = {model: [name for swap in swaps for name in strangers[swap]] for model, swaps in models.items()}
    return {model: tuple(dict.fromkeys(found)) for model, found in names.items() if found}


def _what_was_left(left: Mapping[str, tuple[str, ...]]) -> str:
    models = "; ".join(f"{model} ({', '.join(names)})" for model, names in left.items())
    return (
        f"Not patched, because the code of mlx-lm {metadata.version('mlx-lm')} as it is loaded differs from "
        f"that of release {WRITTEN_FOR}: {models}."
    )
