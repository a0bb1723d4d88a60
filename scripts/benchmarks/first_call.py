"""Times a row's first call in a new process, on small inputs: `first_call.py ROW`.

The libraries are imported and the inputs are on the device before the clock starts.
"""

import os
import subprocess
import sys
import tempfile

from harness import time_once
from libraries import OURS

from mlxbridge.selftest.rows import ROWS

# Where mlxbridge, MLX and CUDA keep what they have compiled.
_CACHES = ("MLXBRIDGE_CACHE", "MLX_PTX_CACHE_DIR", "CUDA_CACHE_PATH", "TMPDIR")


def first_calls(row: str) -> list[float]:
    """Milliseconds with nothing compiled, and then with the disk caches filled."""
    with tempfile.TemporaryDirectory() as folder:
        env = os.environ | dict.fromkeys(_CACHES, folder)
        return [float(subprocess.check_output([sys.executable, __file__, row], env=env)) for _ in range(2)]


def main(name: str) -> None:
    (row,) = (row for row in ROWS if row.name == name)
    library = OURS.load()
    arrays = [library.array(x) for x in row.inputs("small")]
    print(time_once(lambda: library.wait(row.call(library, *arrays))))


if __name__ == "__main__":
    main(*sys.argv[1:])
