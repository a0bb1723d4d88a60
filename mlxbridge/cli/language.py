"""Loads the language model that a command names."""

import importlib.util
import sys
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from mlxbridge.lm.loading import LanguageModel, load_model, mlx_lm_module


def load_language_model(options: Namespace, stage: Callable[[str], None]) -> LanguageModel:
    if options.inputs:
        raise ValueError(f"--inputs is for functions, and {options.source} would be a language model")
    if not options.trust_remote_code:  # a model's own code may use any part of mlx-lm
        _import_mlx_lm_without_transformers()
    return load_model(
        options.source,
        trust_remote_code=options.trust_remote_code,
        adapter_path=options.adapter_path,
        progress=stage,
    )


def _import_mlx_lm_without_transformers() -> None:
    """Import its model loader alone, leaving its top level unrun and its tokenizers for when they are used.

    Those import transformers, and that PyTorch: more time and memory than the conversion itself takes.
    Only a command, which has its process to itself, may do this.
    """
    spec = None if "mlx_lm" in sys.modules else importlib.util.find_spec("mlx_lm")
    if spec is None:
        return

    def load_tokenizer(*args: Any, **kwargs: Any) -> Any:
        return mlx_lm_module("tokenizer_utils").load(*args, **kwargs)

    stand_in = ModuleType("mlx_lm.tokenizer_utils")
    vars(stand_in).update(TokenizerWrapper=Any, load=load_tokenizer)
    sys.modules |= {"mlx_lm": importlib.util.module_from_spec(spec), stand_in.__name__: stand_in}
    try:
        mlx_lm_module("utils")
    finally:
        del sys.modules[stand_in.__name__]


def read_text(file: Path, tokens: int) -> str:
    """More than enough of it for `tokens`, however large the file is."""
    try:
        with file.expanduser().open(encoding="utf-8-sig") as opened:
            return opened.read(64 * tokens)
    except UnicodeDecodeError:
        raise ValueError(f"{file} is not UTF-8 text") from None
