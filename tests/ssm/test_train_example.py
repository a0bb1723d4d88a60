"""The training example learns, alone and on two ranks."""

import re
import socket
import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "train_mamba.py"


def final_lines(*command):
    output = subprocess.run(command, capture_output=True, text=True, check=True, timeout=300).stdout
    return sorted(re.findall(r"rank (\d) of (\d): final loss ([\d.]+), weight checksum ([\d.]+)", output))


def test_one_process_learns():
    ((_, size, loss, _),) = final_lines(sys.executable, EXAMPLE)
    assert size == "1"
    assert float(loss) < 0.3, "guessing gives 2.08"


def test_two_ranks_on_loopback_learn_the_same_weights():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    launch = [Path(sys.executable).with_name("mlx.launch"), "--backend", "ring", "--hosts", "127.0.0.1"]
    first, second = final_lines(*launch, "-n", "2", "--starting-port", port, sys.executable, EXAMPLE)
    assert (first[:2], second[:2]) == (("0", "2"), ("1", "2"))
    assert max(float(first[2]), float(second[2])) < 0.3
    assert first[3] == second[3]
