"""The `mlxbridge` command. Each command's module imports what it needs only when it runs."""

import argparse
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

from mlxbridge.cli import convert, doctor, generate, inspect, mlx_lm, verify
from mlxbridge.cli.output import one_line
from mlxbridge.errors import MLXBridgeError

_COMMANDS = {
    "convert": convert,
    "verify": verify,
    "inspect": inspect,
    "generate": generate,
    "doctor": doctor,
    "mlx-lm": mlx_lm,
}


class _OneLineParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {one_line(message)} (see `{self.prog} --help`)\n")


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib.metadata import version

        print(f"mlxbridge {version('mlxbridge')}")
        parser.exit()


def _parser() -> argparse.ArgumentParser:
    parser = _OneLineParser(
        prog="mlxbridge", description="Convert MLX models to Core ML, and check the result."
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        if module is not mlx_lm:
            command.add_argument("--json", action="store_true", help="print the report as JSON")
        command.add_argument("--traceback", action="store_true", help="show where an error came from")
        command.set_defaults(run=module.run)
    return parser


def _describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}: {error.filename}" if error.filename else error.strerror
    if isinstance(error, MLXBridgeError | OSError | TypeError | ValueError):
        return str(error).replace("allow_kernels=True", "--trust-remote-code")
    return f"{type(error).__name__}: {error} (--traceback shows where)"


def _note(message: Any, *_: Any, **__: Any) -> None:
    print(f"mlxbridge: note: {one_line(str(message))}", file=sys.stderr)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    options = _parser().parse_args(arguments)
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    # Being told to stop unwinds like Ctrl-C, so that temporary packages are removed.
    on_terminate = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _note
            status = options.run(options)
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        print("mlxbridge: interrupted", file=sys.stderr)
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as under `| head`; Python would complain again as it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except Exception as error:
        if options.traceback:
            raise
        print(f"mlxbridge: error: {one_line(_describe(error))}", file=sys.stderr)
        return 1
    finally:
        signal.signal(signal.SIGTERM, on_terminate)
