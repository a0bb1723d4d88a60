"""The training example, under mlx.launch."""

import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "train_mamba.py"


@pytest.mark.slow
def test_two_ranks_on_loopback_learn_the_same_weights():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    launch = [Path(sys.executable).with_name("mlx.launch"), "--backend", "ring", "--hosts", "127.0.0.1"]
    command = [*launch, "-n", "2", "--starting-port", port, sys.executable, EXAMPLE]
    output = subprocess.run(command, capture_output=True, text=True, check=True, timeout=300).stdout

    ranks = sorted(re.findall(r"rank (\d) of 2: final loss ([\d.]+), weight checksum ([\d.]+)", output))
    assert [rank for rank, _, _ in ranks] == ["0", "1"], output
    assert all(float(loss) < 0.3 for _, loss, _ in ranks), "guessing gives 2.08"
    assert len({checksum for _, _, checksum in ranks}) == 1
