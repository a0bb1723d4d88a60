"""Convert a model to Core ML or Core AI, and verify what was written."""

import warnings
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from mlxbridge.cli.arguments import (
    add_compute_units,
    add_inputs,
    add_source,
    count_up_to,
    lengths_up_to,
    not_negative,
    refuse,
)
from mlxbridge.cli.output import progress, report
from mlxbridge.files import megabytes

if TYPE_CHECKING:
    from mlxbridge.runtime import Function, Program

_DEFAULT_CONTEXT, _DEFAULT_CHUNK = 1024, 64
_MOST_EXAMPLE_TOKENS = 1 << 16
_LONGEST_CONTEXT = 1 << 17
# The tokens of one call, whose attention grows with their square; and the functions of one package.
_LONGEST_CALL, _MOST_LENGTHS = 1 << 14, 128


def add_arguments(parser: ArgumentParser) -> None:
    add_source(parser)
    parser.add_argument(
        "-o",
        "--output",
        metavar="PATH",
        help=".mlpackage, .aimodel or .mlxbridge (default: the source's name)",
    )
    parser.add_argument(
        "--format", choices=("coreml", "coreai"), help="by default coreai for an .aimodel, and else coreml"
    )
    parser.add_argument("--precision", choices=("float16", "float32"), default="float16")
    parser.add_argument(
        "--compress",
        metavar="HOW",
        help="int8, palette8, palette6 or palette4; or keep, to store an MLX-quantised model at its size",
    )
    parser.add_argument(
        "--no-verify", dest="verify", action="store_false", help="skip the comparison with MLX"
    )
    parser.add_argument(
        "--tolerance", type=not_negative, help="the largest error, as a share of an output's size"
    )
    add_inputs(
        parser,
        "--example",
        "FILE",
        "another call to verify and calibrate on: an .npy file for each input, or a text file for a language "
        "model; repeat the option for several",
    )
    parser.add_argument(
        "--metric", metavar="FILE.py:NAME", help="your own error, NAME(got, want), to hold to --tolerance"
    )
    parser.add_argument(
        "--keep-float32",
        nargs="+",
        action="extend",
        default=[],
        metavar="MODULE",
        help="paths of modules to keep in float32, such as model.layers.2",
    )
    add_compute_units(parser)
    language = parser.add_argument_group("language models")
    form = language.add_mutually_exclusive_group()
    form.add_argument(
        "--seq-len",
        type=lengths_up_to(_LONGEST_CALL),
        action="extend",
        metavar="N[,N...]",
        help="a function from N ids to logits, for each N; a range such as 1:512 makes one for them all",
    )
    form.add_argument(
        "--context",
        type=count_up_to(_LONGEST_CONTEXT),
        metavar="N",
        help=f"prefill and decode functions with a cache of N tokens (the default, with {_DEFAULT_CONTEXT})",
    )
    language.add_argument(
        "--chunk",
        type=count_up_to(_LONGEST_CALL),
        metavar="N",
        help=f"tokens per prefill call (default: {_DEFAULT_CHUNK})",
    )


def run(options: Namespace) -> int:
    from mlxbridge.cli.sources import is_function, load_attribute
    from mlxbridge.coreml.neural_engine import IPHONE_BYTES
    from mlxbridge.formats import Compression
    from mlxbridge.lm.tokenizer_files import check_tokenizer_destination, save_tokenizer
    from mlxbridge.runtime import check_destination
    from mlxbridge.runtime.formats import DEFAULT, FORMATS, format_for

    if options.compress not in (None, *get_args(Compression)):
        raise ValueError(f"--compress takes {', '.join(get_args(Compression))}, not {options.compress!r}")
    function = is_function(options.source)
    name = Path(options.source).stem if function else Path(options.source).absolute().name
    target = check_destination(options.output or f"{name}{FORMATS.get(options.format, DEFAULT).suffix}")
    format = format_for(target, options.format)
    FORMATS[format].require(options.compress)
    ships_tokenizer = not function and not options.seq_len
    if ships_tokenizer:
        check_tokenizer_destination(target)
    with progress() as stage:
        program, model = (_function if function else _language_model)(
            options,
            precision=options.precision,
            verify=options.verify,
            tolerance=options.tolerance,
            metric=options.metric and load_attribute(options.metric),
            keep_float32=options.keep_float32,
            compression=options.compress,
            format=format,
            compute_units=options.compute_units,
            progress=stage,
        )
        stage("Saving")
        if not options.output and any(_needs_bundle(f) for f in program.functions.values()):
            target = target.with_suffix(".mlxbridge")
        program.save(target)
        tokenizer = save_tokenizer(model, target) if ships_tokenizer and model.has_tokenizer else None
    facts = _facts(program, target, tokenizer)
    if not function and target.suffix != ".mlxbridge" and facts["bytes"] > IPHONE_BYTES:
        warnings.warn(
            "an iPhone's Neural Engine takes at most 1 GB a model: for one in parts, name the output "
            f"{target.with_suffix('.mlxbridge')}",
            stacklevel=1,
        )
    report(options, facts, _lines(program, facts))
    return 0


def _needs_bundle(function: "Function") -> bool:
    return function.plan.is_hybrid or len(function.plan.segments) > 1


def _function(options: Namespace, **settings: Any) -> tuple["Program", Any]:
    from mlxbridge.cli.sources import load_examples, with_more_calls
    from mlxbridge.runtime import convert_functions

    refuse(options, "is for language models: give a function --inputs", "seq_len", "context", "chunk")
    refuse(options, "is for language models", "adapter_path")
    settings["progress"]("Loading")
    examples = load_examples(options.source, options.inputs, options.trust_remote_code)
    return convert_functions(with_more_calls(examples, options.example), **settings), None


def _language_model(options: Namespace, **settings: Any) -> tuple["Program", Any]:
    from mlxbridge.cli.language import load_language_model, read_text
    from mlxbridge.coreml.neural_engine import IPHONE_BYTES
    from mlxbridge.lm.export import convert_cached, convert_logits

    if len(set(options.seq_len or ())) > _MOST_LENGTHS:
        raise ValueError(f"--seq-len is past the limit of {_MOST_LENGTHS} lengths")
    if options.seq_len:
        refuse(options, "is for a model with a cache, which --seq-len does not make", "chunk")
    texts = [read_text(Path(file), _MOST_EXAMPLE_TOKENS) for files in options.example for file in files]
    model = load_language_model(options, settings["progress"])
    settings["texts"] = texts
    # Parts are for the Neural Engine, which runs only fixed sizes.
    is_fixed = all(isinstance(length, int) for length in options.seq_len or ())
    if is_fixed and (not options.output or Path(options.output).suffix == ".mlxbridge"):
        settings["part_size"] = IPHONE_BYTES
    if options.seq_len:
        return convert_logits(model, options.seq_len, **settings), model
    context = options.context or min(_DEFAULT_CONTEXT, model.max_tokens or _DEFAULT_CONTEXT)
    return convert_cached(model, context, options.chunk or _DEFAULT_CHUNK, **settings), model


def _facts(program: "Program", target: Path, tokenizer: Path | None) -> dict[str, Any]:
    from mlxbridge.files import size_of

    return {
        "output": str(target),
        "bytes": size_of(target),
        "tokenizer": tokenizer and str(tokenizer),
        "functions": {name: [s.backend for s in f.plan.segments] for name, f in program.functions.items()},
        "weights": [asdict(weights) for weights in program.weights],
        "verification": None if program.report is None else program.report.to_dict(),
    }


def _lines(program: "Program", facts: dict[str, Any]) -> Iterator[str]:
    yield f"Wrote {facts['output']} ({megabytes(facts['bytes'])}; {', '.join(program.functions)})."
    if len(program.weights) > 1 and not program.plan.is_hybrid:
        sizes = ", ".join(megabytes(weights.stored_bytes) for weights in program.weights)
        yield f"It is in {len(program.weights)} parts that run one after another: {sizes}."
    if facts["tokenizer"]:
        yield f"Wrote its tokenizer to {facts['tokenizer']}."
    for name, function in program.functions.items():
        if function.plan.is_hybrid:
            yield f"Part of {name} stays in MLX:"
            yield from (f"  {line}" for line in str(function.plan).splitlines())
    if compressed := [weights for weights in program.weights if weights.compression]:
        stored = megabytes(sum(weights.stored_bytes for weights in compressed))
        dense = megabytes(sum(weights.dense_bytes for weights in compressed))
        error = f"the worst tensor is off by {max(weights.error for weights in compressed):.2%} of its RMS"
        yield f"Weights ({compressed[0].compression}): {stored} instead of {dense}; {error}."
    yield from ["Not verified."] if program.report is None else str(program.report).splitlines()
