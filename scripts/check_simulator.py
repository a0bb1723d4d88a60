"""Run Apple's op tests, from the installed coremltools, against the simulator.

    python scripts/check_simulator.py                   # every case: about an hour
    python scripts/check_simulator.py --sample 3        # three cases of each test
    python scripts/check_simulator.py -k Conv -x        # other arguments go to pytest

Their expected values pass on real Macs. Each runs in float16, as at Apple, and in float32, where its
tolerance is far tighter. Cases that use an op which the simulator lacks are skipped and counted.
They need PyTorch, and a few need TensorFlow.
"""

import argparse
import gc
import os
import random
import re
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
os.environ |= {"PYMIL_TEST_TARGETS": "mlprogram", "INCLUDE_MIL_FP32_UNIT_TESTS": "1", "TQDM_DISABLE": "1"}

import fake_mac

from mlxbridge.coreml.simulator.table import OPS
from mlxbridge.errors import PackageError

APPLES_TESTS = Path(fake_mac.ct.__file__).parent / "converters" / "mil" / "mil" / "ops" / "tests"
NOT_APPLICABLE = {
    r"invalid_indices.*validate_indices=False": "expects an undefined result, which the simulator refuses",
    r"Scatter.*programmatic.*'fp16'.*mode=div": "may expect quotients past float16's range",
    r"LocalResponseNorm.*smoke.*'fp32'": "ignores the neighbours, which only float16's tolerance hides",
}
ops_run: set[str] = set()


class Proxy(fake_mac.ModelProxy):
    def __init__(self, *arguments):
        try:
            super().__init__(*arguments)
        except PackageError as error:
            if "cannot run these ops" not in str(error):
                raise
            pytest.skip("not simulated:" + str(error).rpartition(":")[2])

    def accepted(self, feature, array):
        return array.astype(feature.dtype)

    def predict(self, data, state):
        ops = list(self.model.function.block.walk())
        values = [value for op in ops for value in (*op.operands(), *op.outputs)]
        if "precision='fp32'" in os.environ["PYTEST_CURRENT_TEST"] and any(v.dtype == "fp16" for v in values):
            pytest.skip("float16 data at float32's tolerance, which Apple does not run")
        ops_run.update(op.type for op in ops)
        try:
            return super().predict(data, state)
        except PackageError as error:
            if isinstance(error.__cause__, IndexError):  # what Core ML says when it validates indices
                raise RuntimeError(f"Error computing NN outputs: {error}") from error
            raise


class Plugin:
    def __init__(self, sample):
        self.sample = sample
        self.passed_by_op = Counter()

    def pytest_collection_modifyitems(self, items):
        """Keep the cases that run a model, and of those a seeded sample per test."""
        by_test = defaultdict(list)
        for item in items:
            for pattern, reason in NOT_APPLICABLE.items():
                if re.search(pattern, item.nodeid):
                    item.add_marker(pytest.mark.skip(reason))
            if "backend" in item.fixturenames:
                by_test[item.nodeid.partition("[")[0]].append(item)
        pick = random.Random(0).sample
        items[:] = [item for cases in by_test.values() for item in pick(cases, min(len(cases), self.sample))]

    def pytest_collection_finish(self):
        gc.freeze()  # coremltools collects garbage in every conversion, and would walk all the cases

    def pytest_runtest_logreport(self, report):
        if report.when == "call":
            self.passed_by_op.update(ops_run if report.passed else ())
            ops_run.clear()

    def pytest_terminal_summary(self, terminalreporter):
        counts = ", ".join(f"{op} {count}" for op, count in sorted(self.passed_by_op.items()))
        terminalreporter.write_line(f"Passing cases by op: {counts}")
        terminalreporter.write_line(f"Ops never run: {', '.join(sorted(OPS.keys() - self.passed_by_op))}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--sample", type=int, default=sys.maxsize, help="cases to run of each test")
    parser.add_argument("--files", default="iOS*/test_*.py", help="pattern of Apple's test files")
    options, for_pytest = parser.parse_known_args()
    import coremltools.converters.mil.testing_utils  # noqa: F401  (so that it is patched too)

    fake_mac.install(pytest.MonkeyPatch(), Proxy)
    files = sorted(APPLES_TESTS.glob(options.files))
    with tempfile.TemporaryDirectory() as tempfile.tempdir:  # each case leaves a package behind
        quiet = ["-q", "-c", os.devnull, "-p", "no:cacheprovider", "-W", "ignore", "--show-capture=no"]
        return pytest.main(
            [*map(str, files), *quiet, f"--rootdir={APPLES_TESTS}", *for_pytest], [Plugin(options.sample)]
        )


if __name__ == "__main__":
    sys.exit(main())
