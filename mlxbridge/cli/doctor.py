"""Show which devices and back ends are ready, absent or broken."""

from argparse import ArgumentParser, Namespace
from dataclasses import asdict

import mlxbridge
from mlxbridge.cli.output import report


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--self-test", action="store_true", help="also run every kernel and some conversions against oracles"
    )
    parser.add_argument(
        "--benchmark", action="store_true", help="also time some kernels beside plain MLX and mlx-lm"
    )


def run(options: Namespace) -> int:
    def show(line: object) -> None:
        """At once, so that a crash in a driver shows where it happened."""
        if not options.json:
            print(line, flush=True)

    status = mlxbridge.status()
    findings, failed = status.to_dict(), 0
    show(status)
    if options.self_test:
        from mlxbridge.selftest import self_test

        findings["self_test"] = []
        for result in self_test():
            show(result)
            findings["self_test"].append(asdict(result))
            failed += not result.passed
        show(f"{len(findings['self_test']) - failed} passed, {failed} failed")
    if options.benchmark:
        from mlxbridge.cli import speed

        show(speed.HEADING)
        findings["benchmark"] = []
        for timing in speed.timings():
            show(timing)
            findings["benchmark"].append(asdict(timing))
            failed += timing.failed
    report(options, findings, ())
    return 1 if status.broken or failed else 0
