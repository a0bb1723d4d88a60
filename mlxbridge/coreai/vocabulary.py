"""What Core AI cannot run, and so stays in MLX."""

from mlxbridge.errors import ConversionError
from mlxbridge.lowering import Vocabulary
from mlxbridge.lowering.expr import INT32, Var, reached

# Conversion unrolls such layers instead.
_MISSING = dict.fromkeys(("gru", "lstm", "rnn"), "FORMAT's public API has no recurrent op, and no loop")


def narrow_codes(what: str) -> ConversionError:
    return ConversionError(
        f"Core AI's public API cannot pack codes of under eight bits, so it cannot store {what}: "
        'use compression="int8" or "palette8", or format="coreml"'
    )


def may_overflow(x: Var) -> bool:
    """The bounds of an int32 that wraps are cut to the type's own."""
    return x.dtype == "int32" and (x.bounds[0] <= INT32[0] or x.bounds[1] >= INT32[1])


def _objection(x: Var) -> str | None:
    if x.op.startswith("scatter") and x.params["mode"] == "mul" and may_overflow(x):
        return "FORMAT's runtime crashes if a scattered product of integers overflows, as this one may"
    if x.op in ("reduce_prod", "reduce_sum") and may_overflow(x) and _is_static(x):
        return "FORMAT's compiler does not wrap a sum or product of constant integers that overflows"
    return None


def _is_static(x: Var) -> bool:
    return all(earlier.op != "input" for earlier in reached([x]))


VOCABULARY = Vocabulary("Core AI", _MISSING, _objection)
