"""A row for every public function. The parity tests, the self-test and the benchmark all read these."""

from mlxbridge.selftest.rows import features, ops, signal, ssm

ROWS = [*ssm.ROWS, *ops.ROWS, *signal.ROWS, *features.ROWS]
