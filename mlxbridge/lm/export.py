"""Converts an mlx-lm model: as ids to logits, or as prefill and decode functions with a cache."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from mlxbridge.accuracy import error_of
from mlxbridge.errors import ConversionError
from mlxbridge.lm.cache import Cache, empty_cache, is_state, mlx_lm_cache, step
from mlxbridge.lm.loading import LanguageModel
from mlxbridge.lm.patch import patched_in_this_thread
from mlxbridge.lm.samples import sample_ids
from mlxbridge.lm.session import CONTEXT_KEY, Session
from mlxbridge.lm.tokenizer_files import DIGEST_KEY, digest_of, tokenizer_files
from mlxbridge.runtime import Example, Program, convert_functions

_CACHE_TOLERANCE = 1e-2  # a GPU may multiply float32 at reduced precision


def convert_logits(
    model: LanguageModel, lengths: Sequence[int], texts: Sequence[str] = (), **options: Any
) -> Program:
    """A function from ids [1, length] to logits, for each length.

    It is verified on `texts` as well as on the built-in one. `options` are those of `convert`.
    """
    longest = max(lengths)
    model.check_length(longest)
    ids = sample_ids(model, longest) if options.get("verify", True) else [0] * longest
    others = [sample_ids(model, longest, text) for text in texts]
    examples = {
        f"length_{n}" if len(set(lengths)) > 1 else "main": Example(
            model,
            [mx.array([ids[:n]], mx.int32)],
            output_names=["logits"],
            examples=[[mx.array([other[:n]], mx.int32)] for other in others],
        )
        for n in lengths
    }
    with patched_in_this_thread(model.model):
        return convert_functions(examples, **options)


def convert_cached(
    model: LanguageModel, context: int, chunk: int = 64, texts: Sequence[str] = (), **options: Any
) -> Program:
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
    others = [sample_ids(model, chunk, text) for text in texts]

    def example(fn: Any, length: int, output_names: list[str]) -> Example:
        more = [{"input_ids": mx.array([other[:length]]), "position": mx.array([0])} for other in others]
        return Example(fn, session.arguments(ids[:length], length), output_names=output_names, examples=more)

    examples = {"decode": example(decode, 1, ["logits", *names]), "prefill": example(prefill, chunk, names)}
    metadata = {CONTEXT_KEY: str(context), DIGEST_KEY: digest_of(tokenizer_files(model))}
    metadata |= options.pop("metadata", None) or {}
    with patched_in_this_thread(model.model):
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
    # Verification also tries the last position, at which every slot is read.
    for name, entries in session.cache.items():
        if not is_state(name):
            session.cache[name] = entries[:, :, mx.arange(entries.shape[2]) % chunk]
    return ids[chunk:]
