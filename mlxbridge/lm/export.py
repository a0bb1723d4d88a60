"""Converts an mlx-lm model: as ids to logits, or as prefill and decode functions with a cache."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import mlx.core as mx
import numpy as np

from mlxbridge.accuracy import error_of, on_host
from mlxbridge.capture.tracing import NotStatic
from mlxbridge.coreml.runner import SimulatorWarning
from mlxbridge.errors import ConversionError
from mlxbridge.lm.agreement import DIVERGENCE_KEY, top1_agreement
from mlxbridge.lm.cache import Cache, empty_cache, full_slots, is_state, mlx_lm_cache, step
from mlxbridge.lm.calibration import calibration_example
from mlxbridge.lm.loading import LanguageModel
from mlxbridge.lm.patch import patched_in_this_thread
from mlxbridge.lm.positions import positions_by_token
from mlxbridge.lm.samples import sample_ids
from mlxbridge.lm.session import CONTEXT_KEY, Session, Step, host_cache
from mlxbridge.lm.tokenizer_files import DIGEST_KEY, digest_of, tokenizer_files
from mlxbridge.precision.ranges import LARGEST, peak
from mlxbridge.runtime import Example, Flexible, Program, convert_functions
from mlxbridge.runtime.conversion.compression import CALIBRATED

_USUAL_LENGTH = 100  # where precisions are chosen, for a range of lengths
_CACHE_TOLERANCE = 1e-2  # a GPU may multiply float32 at reduced precision
_LARGEST_ENTRY = LARGEST / 16
# The length of the text on which the loss of compression is measured.
_MEASURED_TOKENS = 96


def convert_logits(
    model: LanguageModel, lengths: Sequence[int | tuple[int, int]], texts: Sequence[str] = (), **options: Any
) -> Program:
    """A function from ids [1, length] to logits, for each length or each range of them, (least, most).

    It is verified on `texts` as well as on the built-in one. `options` are those of `convert_functions`.
    """
    longest = max(n if isinstance(n, int) else n[1] for n in lengths)
    model.check_length(longest)
    ids = sample_ids(model, longest) if options.get("verify", True) else [0] * longest
    others = [sample_ids(model, longest, text) for text in texts]
    examples = {}
    for length in lengths:
        least, most = (length, length) if isinstance(length, int) else length
        x = mx.array([ids[: min(most, max(least, _USUAL_LENGTH))]], mx.int32)
        name = f"length_{most}" if least == most else f"length_{least}_to_{most}"
        examples[name if len(set(lengths)) > 1 else "main"] = Example(
            model,
            [x if least == most else Flexible(x, {1: (least, most, "length")})],
            output_names=["logits"],
            examples=[[mx.array([other[:most]], mx.int32)] for other in others],
        )
    with patched_in_this_thread(model.model):
        return _converted(model, examples, texts, options)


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

    ids = sample_ids(model, 2 * chunk)
    others = [sample_ids(model, chunk, text) for text in texts]
    metadata = {CONTEXT_KEY: str(context), DIGEST_KEY: digest_of(tokenizer_files(model))}
    options["metadata"] = metadata | (options.get("metadata") or {})
    _begin("Checking the cache against mlx-lm's", options)
    with positions_by_token(model.model):
        cache = _warmed_up(model, empty_cache(model.model, context), ids[: chunk + 1])
        if options.get("precision") != "float32":
            cache = _narrowed(cache)
        names = [f"new_{name}" for name in cache]

        def example(fn: Callable[..., Any], length: int, output_names: list[str]) -> Example:
            first = mx.array([ids[chunk : chunk + length]], mx.int32), mx.array([chunk]), cache
            more = [{"input_ids": mx.array([other[:length]]), "position": mx.array([0])} for other in others]
            return Example(fn, first, output_names=output_names, examples=more)

        examples = {
            "decode": example(decode, 1, ["logits", *names]),
            "prefill": example(prefill, chunk, names),
        }
        try:
            with patched_in_this_thread(model.model):
                program = _converted(model, examples, texts, options)
        except NotStatic as error:
            raise _no_fixed_cache(str(error).partition(". ")[0]) from error
    if not all(map(is_state, cache)):
        for name, length in (("decode", 1), ("prefill", chunk)):
            program[name].bounds[1] = 0, full_slots(context) - length
    return program


def _begin(stage: str, options: Mapping[str, Any]) -> None:
    if progress := options.get("progress"):
        progress(stage)


def _no_fixed_cache(why: object) -> ConversionError:
    return ConversionError(f"this model cannot use a fixed-size cache ({why}): use --seq-len")


def _converted(
    model: LanguageModel, examples: Mapping[str, Example], texts: Sequence[str], options: dict[str, Any]
) -> Program:
    if options.get("compression") in CALIBRATED:
        _begin("Writing text to calibrate on", options)
        options["calibration"] = calibration_example(model, texts)
    program = convert_functions(examples, **options)
    if program.report is not None and program.report.loss:
        _begin("Measuring the loss", options)
        _record_loss(program, model)
    return program


def _record_loss(program: Program, model: LanguageModel) -> None:
    """What counts in a language model is its next token, and the chances that it gives the others."""
    assert program.report is not None and program.report.loss
    with warnings.catch_warnings(action="ignore", category=SimulatorWarning):
        findings = top1_agreement(program, model, sample_ids(model, _MEASURED_TOKENS)).values()
    worst = max(findings, key=lambda found: found.divergence)
    if not math.isfinite(worst.divergence):
        raise ConversionError("with compressed weights the model's logits are not finite")
    program.metadata[DIVERGENCE_KEY] = f"{worst.divergence:.3g}"
    note = (
        f"On {worst.tokens} tokens of a text that it was not calibrated on, its KL divergence from MLX is "
        f"{worst.divergence:.2g}."
    )
    loss = replace(program.report.loss, changed=worst.tokens - worst.same, rows=worst.tokens)
    program.report = replace(program.report, loss=loss, notes=[*program.report.notes, note])


def _warmed_up(model: LanguageModel, empty: Cache, ids: list[int]) -> Cache:
    """A cache that has read all of `ids` but the last.

    Verification compares the package with our form of the cache, so that is compared with mlx-lm's here.
    """
    chunk = len(ids) - 1
    expected = model.model(mx.array([ids]), cache=mlx_lm_cache(model.model))[0, -1]
    stored = host_cache({name: x.shape for name, x in empty.items()})
    decode = _in_mlx(model, empty)
    session = Session(lambda inputs: decode(inputs)[1:], decode, stored, chunk, len(ids))
    try:
        session.take_in(ids[:-1])
        # Verification also tries the last position, at which every slot is read.
        filled = {
            name: x if is_state(name) else x[:, :, np.arange(x.shape[2]) % chunk]
            for name, x in stored.items()
        }
        cache = empty | {name: mx.array(x) for name, x in filled.items()}
        logits = session.read(ids[-1:])
    except (AttributeError, TypeError, ValueError) as error:
        raise _no_fixed_cache(error) from error
    if not error_of(np.asarray(logits), np.asarray(expected)) <= _CACHE_TOLERANCE:
        raise ConversionError("with a fixed-size cache this model's logits are not mlx-lm's: use --seq-len")
    return cache


def _narrowed(cache: Cache) -> Cache:
    """Keys and values in float16, if they leave it room. A state stays float32, as its rounding adds up."""
    entries = {name: x for name, x in cache.items() if not is_state(name)}
    if any(x.size and peak(x) > _LARGEST_ENTRY for x in entries.values()):
        return cache
    cache = cache | {name: x.astype(mx.float16) for name, x in entries.items()}
    mx.eval(cache)
    return cache


def _in_mlx(model: LanguageModel, empty: Cache) -> Step:
    names = [name for name, x in empty.items() if x.size]

    def decode(inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        input_ids, position, *stored = map(mx.array, inputs)
        logits, new = step(model.model, input_ids, position, empty | dict(zip(names, stored, strict=True)))
        return [on_host(y) for y in (logits, *(new[name] for name in names))]

    return decode
