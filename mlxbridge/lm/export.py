"""Converts an mlx-lm model: as ids to logits, or as prefill and decode functions with a cache."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any

import mlx.core as mx
import numpy as np

from mlxbridge.accuracy import error_of
from mlxbridge.errors import ConversionError, MLXBridgeError
from mlxbridge.lm.cache import Cache, empty_cache, mlx_lm_cache, step
from mlxbridge.lm.loading import LanguageModel
from mlxbridge.lm.samples import sample_ids
from mlxbridge.lm.session import CONTEXT_KEY, Session
from mlxbridge.lm.tokenizer_files import DIGEST_KEY, digest_of, tokenizer_files
from mlxbridge.runtime import Example, Program, convert_functions

_CACHE_TOLERANCE = 1e-2  # a GPU may multiply float32 at reduced precision


def convert_logits(model: LanguageModel, lengths: Sequence[int], **options: Any) -> Program:
    """A function from ids [1, length] to logits, for each length. `options` are those of `convert`."""
    model.check_length(max(lengths))
    ids = sample_ids(model, max(lengths)) if options.get("verify", True) else [0] * max(lengths)
    examples = {
        f"length_{n}" if len(set(lengths)) > 1 else "main": Example(
            model, [mx.array([ids[:n]], mx.int32)], output_names=["logits"]
        )
        for n in lengths
    }
    with _scans_in_parallel(model):
        return convert_functions(examples, **options)


def convert_cached(model: LanguageModel, context: int, chunk: int = 64, **options: Any) -> Program:
    """The functions "prefill", for `chunk` tokens, and "decode", with a cache of `context` tokens."""
    if context < 2 or chunk < 1:
        raise ValueError(
            f"the context must be at least 2 and the chunk at least 1, not {context} and {chunk}"
        )
    model.check_length(context)
    chunk = min(chunk, context // 2)

    def prefill(input_ids: mx.array, position: mx.array, cache: Cache) -> Cache:
        return decode(input_ids, position, cache)[1]

    def decode(input_ids: mx.array, position: mx.array, cache: Cache) -> tuple[mx.array, Cache]:
        return step(model.model, input_ids, position, cache)

    session = Session(prefill, decode, empty_cache(model.model, context), chunk, context)
    if progress := options.get("progress"):
        progress("Checking the cache against mlx-lm's")
    ids = _warm_up(model, session)
    names = [f"new_{name}" for name in session.cache]
    examples = {
        "decode": Example(decode, session.arguments(ids[:1], 1), output_names=["logits", *names]),
        "prefill": Example(prefill, session.arguments(ids, chunk), output_names=names),
    }
    metadata = {CONTEXT_KEY: str(context), DIGEST_KEY: digest_of(tokenizer_files(model))}
    metadata |= options.pop("metadata", None) or {}
    with _scans_in_parallel(model):
        return convert_functions(examples, metadata=metadata, **options)


def _warm_up(model: LanguageModel, session: Session) -> list[int]:
    """Fill part of the cache with real text, and return the chunk that comes next.

    Verification compares the package with our form of the cache, so that is compared with mlx-lm's here.
    """
    chunk = session.chunk
    ids = sample_ids(model, 2 * chunk)
    expected = model.model(mx.array([ids[: chunk + 1]]), cache=mlx_lm_cache(model.model))[0, -1]
    try:
        session.store(session.prefill(*session.arguments(ids[:chunk], chunk)), chunk)
        logits = session.decode(*session.arguments([ids[chunk]], 1))[0][0, -1]
    except (AttributeError, TypeError, ValueError) as error:
        raise ConversionError(f"this model cannot use a fixed-size cache ({error}): use --seq-len") from error
    if not error_of(np.asarray(logits), np.asarray(expected)) <= _CACHE_TOLERANCE:
        raise ConversionError("with a fixed-size cache this model's logits are not mlx-lm's: use --seq-len")
    return ids[chunk:]


def _scans_in_parallel(model: LanguageModel) -> ExitStack:
    """mlx-lm's Mamba layers trace to a step per token. Ours do not, and keep their state in float32."""
    if any("A_log" in module for module in model.model.modules()):
        from mlxbridge.lm.patch import patch_mlx_lm

        with suppress(MLXBridgeError):  # another version of mlx-lm converts as it is
            return patch_mlx_lm()
    return ExitStack()
