"""Show which devices and back ends are ready, absent or broken."""

from argparse import ArgumentParser, Namespace

import mlxbridge
from mlxbridge.cli.output import report


def add_arguments(parser: ArgumentParser) -> None:
    """It has only the options of every command."""


def run(options: Namespace) -> int:
    status = mlxbridge.status()
    if options.json:
        report(options, status.to_dict(), ())
    else:
        print(status)
    return 1 if status.broken else 0
