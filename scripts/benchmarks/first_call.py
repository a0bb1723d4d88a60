"""Times a row's first call in a new process, on small inputs: `first_call.py ROW [PEER]`.

The libraries are imported and the inputs are on the device before the clock starts.
"""

import os
import subprocess
import sys
import tempfile

# Where mlxbridge, MLX, CuPy and CUDA keep what they have compiled.
_CACHES = ("MLXBRIDGE_CACHE", "MLX_PTX_CACHE_DIR", "CUPY_CACHE_DIR", "CUDA_CACHE_PATH", "TMPDIR")


def first_calls(row: str, peer: str | None) -> list[float]:
    """Milliseconds with nothing compiled and then with the disk caches filled: ours, then the peer's."""
    times = []
    for names in ([row], [row, peer]) if peer else ([row],):
        with tempfile.TemporaryDirectory() as folder:
            env = os.environ | dict.fromkeys(_CACHES, folder)
            command = [sys.executable, __file__, *names]
            times += [float(subprocess.check_output(command, env=env)) for _ in range(2)]
    return times


def main(name: str, peer_name: str | None = None) -> None:
    from bench_functions import ROWS, peers_of
    from contest import Entrant, library_of
    from harness import time_once
    from libraries import OURS, peer

    (row,) = (row for row in ROWS if row.name == name)
    library = peer(library_of(peer_name)) if peer_name else OURS.load()
    form = peers_of(row).forms[peer_name] if peer_name else row.call
    print(time_once(Entrant(library, form, row.inputs("small")).forward()))


if __name__ == "__main__":
    main(*sys.argv[1:])
