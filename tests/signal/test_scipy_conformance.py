import re
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts" / "scipy_conformance.py"


@pytest.mark.slow
def test_a_sample_of_scipys_own_tests():
    # Three cases in four belong to test_real_manylens.
    command = [sys.executable, SCRIPT, "--sample", "9", "-k", "not manylens"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    assert int(re.search(r"(\d+) of \d+ tests pass", result.stdout)[1]) > 100


def test_importing_the_package_does_not_import_scipy():
    code = "import sys, mlxbridge.signal; sys.exit('scipy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
