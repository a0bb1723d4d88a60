"""Convert a model to Core ML, and verify what was written."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mlxbridge.cli.arguments import add_source, not_negative, positive
from mlxbridge.cli.output import megabytes, progress, report

if TYPE_CHECKING:
    from mlxbridge.runtime import Program

_DEFAULT_CONTEXT = 1024


def add_arguments(parser: ArgumentParser) -> None:
    add_source(parser)
    parser.add_argument(
        "-o", "--output", metavar="PATH", help=".mlpackage or .mlxbridge (default: the source's name)"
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
        "--tolerance", type=not_negative, help="the largest error, as a share of an output's peak"
    )
    language = parser.add_argument_group("language models")
    form = language.add_mutually_exclusive_group()
    form.add_argument(
        "--seq-len",
        type=lambda text: [positive(part) for part in text.split(",")],
        action="extend",
        metavar="N[,N...]",
        help="a function from N ids to logits, for each N",
    )
    form.add_argument(
        "--context",
        type=positive,
        metavar="N",
        help=f"prefill and decode functions with a cache of N tokens (the default, with {_DEFAULT_CONTEXT})",
    )
    language.add_argument("--chunk", type=positive, default=64, metavar="N", help="tokens per prefill call")


def run(options: Namespace) -> int:
    from mlxbridge.cli.sources import is_function
    from mlxbridge.coreml import COMPRESSIONS
    from mlxbridge.runtime import check_destination

    if options.compress is not None and options.compress not in COMPRESSIONS:
        raise ValueError(
            f"--compress takes {', '.join(filter(None, COMPRESSIONS))}, not {options.compress!r}"
        )
    convert = _function if is_function(options.source) else _language_model
    name = Path(options.source.rpartition(":")[0] or options.source).absolute()
    target = check_destination(
        options.output or f"{name.stem if convert is _function else name.name}.mlpackage"
    )
    with progress() as stage:
        settings = {
            "precision": options.precision,
            "verify": options.verify,
            "tolerance": options.tolerance,
            "compression": options.compress,
            "progress": stage,
        }
        program, tokenizer = convert(options, target, settings, stage)
    facts = _facts(program, target, tokenizer)
    report(options, facts, _lines(program, facts))
    return 0


def _function(
    options: Namespace, target: Path, settings: dict[str, Any], stage: Callable[[str], None]
) -> tuple["Program", None]:
    from mlxbridge.cli.sources import load_examples
    from mlxbridge.runtime import convert_functions

    if options.seq_len or options.context:
        raise ValueError("--seq-len and --context are for language models: give a function --inputs")
    stage("Loading")
    program = convert_functions(
        load_examples(options.source, options.inputs, options.trust_remote_code), **settings
    )
    stage("Saving")
    program.save(target)
    return program, None


def _language_model(
    options: Namespace, target: Path, settings: dict[str, Any], stage: Callable[[str], None]
) -> tuple["Program", Path | None]:
    from mlxbridge.lm.export import convert_cached, convert_logits
    from mlxbridge.lm.loading import load_model, model_folder
    from mlxbridge.lm.tokenizer_files import check_tokenizer_destination, save_tokenizer

    if options.inputs:
        raise ValueError("--inputs is for functions: give a language model --seq-len or --context")
    if not options.seq_len:
        check_tokenizer_destination(target)
    folder = model_folder(options.source, options.trust_remote_code)
    stage("Loading")
    model = load_model(folder, trust_remote_code=options.trust_remote_code)
    if options.seq_len:
        program = convert_logits(model, options.seq_len, **settings)
    else:
        program = convert_cached(model, options.context or _DEFAULT_CONTEXT, options.chunk, **settings)
    stage("Saving")
    program.save(target)
    return program, save_tokenizer(model, target) if model.has_tokenizer and not options.seq_len else None


def _facts(program: "Program", target: Path, tokenizer: Path | None) -> dict[str, Any]:
    from mlxbridge.coreml.compiled import size_of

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
    if facts["tokenizer"]:
        yield f"Wrote its tokenizer to {facts['tokenizer']}."
    for name, function in program.functions.items():
        if function.plan.is_hybrid:
            yield f"Part of {name} stays in MLX:"
            yield from (f"  {line}" for line in str(function.plan).splitlines())
    for weights in program.weights:
        if weights.compression:
            sizes = f"{megabytes(weights.stored_bytes)} instead of {megabytes(weights.dense_bytes)}"
            error = f"the worst tensor is off by {weights.error:.2%} of its RMS"
            yield f"Weights ({weights.compression}): {sizes}; {error}."
    yield "Not verified." if program.report is None else str(program.report)
