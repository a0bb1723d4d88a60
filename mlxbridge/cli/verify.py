"""Compare a saved model with its MLX source, on input that it was not converted with."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mlxbridge.cli.arguments import (
    add_compute_units,
    add_package,
    add_source,
    count_up_to,
    not_negative,
    refuse,
)
from mlxbridge.cli.output import progress, report

if TYPE_CHECKING:
    from mlxbridge.runtime import Program

Findings = dict[str, tuple[dict[str, Any], str]]  # by function: the facts, with "ok", and a sentence

_TOKENS, _MIN_AGREEMENT = 256, 97
_MOST_TOKENS = 1 << 20
# Float16 alone may cause this much.
_LEAST_DIVERGENCE = 0.01


def add_arguments(parser: ArgumentParser) -> None:
    add_package(parser)
    add_source(parser)
    add_compute_units(parser)
    language = parser.add_argument_group("language models")
    language.add_argument(
        "--text", type=Path, metavar="FILE", help="the text to predict (default: a built-in one)"
    )
    language.add_argument(
        "--tokens", type=count_up_to(_MOST_TOKENS), metavar="N", help=f"how much of it (default: {_TOKENS})"
    )
    language.add_argument(
        "--min-agreement",
        type=not_negative,
        metavar="PERCENT",
        help=f"fail if fewer top-1 tokens are MLX's (default: {_MIN_AGREEMENT}; a compressed model is held "
        "to its measured loss instead)",
    )


def run(options: Namespace) -> int:
    from mlxbridge.cli.sources import is_function
    from mlxbridge.runtime import load

    with progress() as stage:
        program = load(
            options.package, allow_kernels=options.trust_remote_code, compute_units=options.compute_units
        )
        findings = (_function if is_function(options.source) else _language_model)(program, options, stage)
    ok = all(facts["ok"] for facts, _ in findings.values())
    texts = (f"{name}: {text}" if len(findings) > 1 else text for name, (_, text) in findings.items())
    lines = (line for text in texts for line in text.splitlines())
    report(options, {"ok": ok, "functions": {name: facts for name, (facts, _) in findings.items()}}, lines)
    return 0 if ok else 1


def _function(program: "Program", options: Namespace, stage: Callable[[str], None]) -> Findings:
    from mlxbridge.cli.sources import load_examples
    from mlxbridge.runtime import Program, verify

    refuse(options, "is for language models", "text", "tokens", "min_agreement", "adapter_path")
    findings = {}
    for name, example in load_examples(options.source, options.inputs, options.trust_remote_code, 1).items():
        stage(f"Verifying {name}")
        by_name = name in program.functions and not options.inputs
        candidates = Program({name: program[name]}) if by_name else program
        found = verify(candidates, example.fn, *example.args, **example.kwargs)
        findings[name] = found.to_dict(), str(found)
    return findings


def _language_model(program: "Program", options: Namespace, stage: Callable[[str], None]) -> Findings:
    from mlxbridge.cli.language import load_language_model, read_text
    from mlxbridge.lm.agreement import DIVERGENCE_KEY, top1_agreement
    from mlxbridge.lm.samples import FOR_CHECKING, sample_ids
    from mlxbridge.runtime.options import LOSS_MARGIN
    from mlxbridge.runtime.report import RUNNERS

    tokens = options.tokens or _TOKENS
    required = _MIN_AGREEMENT if options.min_agreement is None else options.min_agreement
    text = options.text and read_text(options.text, tokens)
    model = load_language_model(options, stage)
    ids = sample_ids(model, tokens, FOR_CHECKING) if text is None else model.encode(text)
    stage("Predicting, with the package and with MLX")
    findings = {}
    for name, found in top1_agreement(program, model, ids[:tokens]).items():
        if options.min_agreement is None and DIVERGENCE_KEY in program.metadata:
            allowed = max(LOSS_MARGIN * float(program.metadata[DIVERGENCE_KEY]), _LEAST_DIVERGENCE)
            ok = found.divergence <= allowed
            verdict = (
                f". The KL divergence is {found.divergence:.2g}, {'within' if ok else 'past'} the "
                f"{allowed:.2g} that its compression allows"
            )
        else:
            ok = 100 * found.same >= required * found.tokens
            verdict = (
                f", {'meeting' if ok else 'below'} the required {required:g}%. "
                f"The KL divergence is {found.divergence:.2g}"
            )
        runner = program[name].runner
        units = program[name].compute_units
        facts = {
            "ok": ok,
            "runner": runner,
            "compute_units": units,
            "tokens": found.tokens,
            "top1_agreement": found.share,
        }
        findings[name] = (
            facts | {"error": found.error, "kl_divergence": found.divergence},
            f"Run by {RUNNERS[runner]}{f' with {units}' if units else ''}, "
            f"{found.same} of {found.tokens} top-1 tokens are MLX's: "
            f"{found.share:.1%}{verdict}. "
            f"The logits are off by at most {found.error:.2g} of their peak.",
        )
    return findings
