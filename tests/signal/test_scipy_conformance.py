import re
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "scripts" / "scipy_conformance.py"


def test_a_sample_of_scipys_own_tests():
    # Most cases belong to test_real_manylens, and the optimiser in test_filtfilt_gust takes minutes.
    command = [sys.executable, SCRIPT, "--sample", "9", "-k", "not manylens and not test_filtfilt_gust"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    assert int(re.search(r"(\d+) of \d+ tests pass", result.stdout)[1]) > 100
