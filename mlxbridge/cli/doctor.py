"""Show which devices and back ends are ready, absent or broken."""

from argparse import ArgumentParser, Namespace
from dataclasses import asdict

import mlxbridge
from mlxbridge.cli.output import report


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--self-test", action="store_true", help="also run every kernel and some conversions against oracles"
    )


def run(options: Namespace) -> int:
    status = mlxbridge.status()
    findings, results = status.to_dict(), []
    if not options.json:
        print(status, flush=True)
    if options.self_test:
        from mlxbridge.selftest import self_test

        for result in self_test():
            results.append(result)
            if not options.json:
                print(result, flush=True)
        findings["self_test"] = [asdict(result) for result in results]
    failed = sum(not result.passed for result in results)
    report(options, findings, [f"{len(results) - failed} passed, {failed} failed"] if results else ())
    return 1 if status.broken or failed else 0
