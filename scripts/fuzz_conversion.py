"""Converts random MLX programs and compares what the saved packages compute with MLX.

python scripts/fuzz_conversion.py --cases 5000 [--mode unseen] [--format coreai]

The default mode draws from every op. "unseen" judges float16 on inputs unlike the example. "flexible"
converts for a range of sizes. "extremes" looks for values that crash a runtime, which would end this script.
"""

import argparse
import sys
import warnings
from collections import Counter

import flexible_programs
import mlx.core as mx
import numpy as np
import unseen_inputs
from random_programs import TOLERANCE, generate
from random_steps import RECIPES

import mlxbridge
from mlxbridge.coreml.runner import SimulatorWarning
from mlxbridge.lowering import integers
from mlxbridge.runtime.formats import FORMATS

_FLOAT16_TOLERANCE = 2e-2


def run_case(seed: int, format: str = "coreml") -> mlxbridge.Program:
    """The converted program of one seed. A wrong result raises AssertionError.

    Four seeds in five are float32, traced on zeros and not verified, so that the lowering stands alone.
    The fifth is float16 as users get it, where verification may keep some ops in float32.
    """
    program = generate(seed, RECIPES)
    if seed % 5:
        # Conversion learns from the example whether a wide integer needs all its bits.
        examples = [mx.zeros_like(x) if mx.issubdtype(x.dtype, mx.inexact) else x for x in program.inputs]
        converted = mlxbridge.convert(program, *examples, precision="float32", verify=False, format=format)
    else:
        converted = mlxbridge.convert(program, *program.inputs, format=format)
    results = zip(program.outputs, converted(*program.inputs), program(*program.inputs), strict=True)
    for position, result, expected in results:
        where = f"v{position} of seed {seed}:\n{program}"
        assert (result.shape, result.dtype) == (expected.shape, expected.dtype), where
        if mx.issubdtype(expected.dtype, mx.inexact):
            limit = (TOLERANCE if seed % 5 else _FLOAT16_TOLERANCE) * np.abs(
                np.nan_to_num(expected, posinf=0, neginf=0)
            ).max()
            np.testing.assert_allclose(result, expected, rtol=0, atol=limit, err_msg=where)
        else:
            np.testing.assert_array_equal(result, expected, err_msg=where)
    return converted


def _placed(seed: int, format: str) -> Counter[str]:
    is_hybrid = run_case(seed, format).plan.is_hybrid
    return Counter(["right, with an MLX segment" if is_hybrid else "right, all in one package"])


def _with_extremes(x: mx.array, random: np.random.Generator) -> mx.array:
    if x.dtype == mx.bool_:
        return x
    if mx.issubdtype(x.dtype, mx.integer):
        low, high = integers.carried(x.dtype)
        extremes = [low, high, 0, 1, max(low, -1)]
    else:
        extremes = [np.nan, np.inf, -np.inf, 0, -0.0, 3e38, -3e38, 1e-40, 2**31, 65504]
    chosen = mx.array(random.choice(extremes, x.shape)).astype(x.dtype)
    return mx.where(mx.array(random.random(x.shape) < 0.5), chosen, x)


def _survived(seed: int, format: str) -> Counter[str]:
    """MLX itself may crash on such values, so a plan with an MLX segment is left out."""
    program = generate(seed, RECIPES)
    converted = mlxbridge.convert(program, *program.inputs, precision="float32", verify=False, format=format)
    if converted.plan.is_hybrid:
        return Counter(["programs left out"])
    random = np.random.default_rng(seed)
    outcomes = Counter(["programs"])
    for _ in range(3):
        try:
            converted(*(_with_extremes(x, random) for x in program.inputs))
            outcomes["calls answered"] += 1
        except (mlxbridge.MLXBridgeError, ValueError):
            outcomes["calls refused"] += 1
    return outcomes


MODES = {
    "ops": _placed,
    "extremes": _survived,
    "flexible": flexible_programs.run_case,
    "unseen": unseen_inputs.run_case,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=5000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--mode", choices=MODES, default="ops")
    parser.add_argument("--format", choices=FORMATS, default="coreml")
    options = parser.parse_args()
    warnings.simplefilter("ignore", SimulatorWarning)
    warnings.filterwarnings("ignore", ".* (starts at|must be a multiple of) ")
    outcomes: Counter[str] = Counter()
    for seed in range(options.first, options.first + options.cases):
        try:
            outcomes += MODES[options.mode](seed, options.format)
        except Exception as error:
            outcome = "wrong" if isinstance(error, AssertionError) else "failed"
            outcomes[outcome] += 1
            print(f"Seed {seed} {outcome}: {error!r}\n".replace("\\n", "\n"), flush=True)
    print("; ".join(f"{count} {outcome}" for outcome, count in outcomes.most_common()))
    return 1 if outcomes["wrong"] or outcomes["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
