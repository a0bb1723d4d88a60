"""Run one of mlx-lm's own commands, such as lora, generate or server, with patch_mlx_lm on."""

import sys
from argparse import REMAINDER, ArgumentParser, Namespace


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("command", help="mlx-lm's command")
    parser.add_argument("arguments", nargs=REMAINDER, help="passed on as they are, --help too")


def run(options: Namespace) -> int:
    from mlxbridge.lm.loading import mlx_lm_module
    from mlxbridge.lm.patch import patch_mlx_lm

    commands = mlx_lm_module("cli")
    own_arguments = sys.argv
    sys.argv = [f"mlxbridge mlx-lm {options.command}", options.command, *options.arguments]
    try:
        with patch_mlx_lm():
            commands.main()
    finally:
        sys.argv = own_arguments
    return 0
