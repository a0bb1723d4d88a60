"""The same as `mlxbridge convert`."""

import sys

from mlxbridge.cli import main

if __name__ == "__main__":
    sys.exit(main(["convert", *sys.argv[1:]]))
