"""Constants as Core AI stores them. Its compiler keeps one copy of equal ones, for all the functions."""

from collections.abc import Iterable

import mlx.core as mx
import numpy as np
import xxhash

from mlxbridge.coreai.ops import DTYPES, Value, ai
from mlxbridge.formats import Compression, WeightReport
from mlxbridge.lowering import Lowered, expr
from mlxbridge.lowering.expr import Var
from mlxbridge.lowering.packed import Packed


class Constants:
    def __init__(self, functions: Iterable[Lowered], compression: Compression | None) -> None:
        self._compression = compression
        self._sizes: dict[bytes, int] = {}
        ops = (x for lowered in functions for x in expr.reached(lowered.outputs))
        self._table_shapes = {x.x.shape for x in ops if x.op == "gather" and x.x.is_constant}

    def is_transposed(self, weight: Var) -> bool:
        """Whether to store a linear layer's weight as [inputs, outputs], in which float32 is fastest.

        One that may also be an embedding stays as that is, to be stored once.
        """
        return weight.dtype == "fp32" and weight.shape not in self._table_shapes

    def value(self, x: Var, transposed: bool = False) -> Value:
        data = x.data.dense() if isinstance(x.data, Packed) else x.data
        assert data is not None
        host = np.asarray(data.astype(mx.float32) if data.dtype == mx.bfloat16 else data)
        with np.errstate(over="ignore"):
            return self._stored(np.asarray(host.T if transposed else host, DTYPES[x.dtype], order="C"))

    def report(self) -> WeightReport:
        size = sum(self._sizes.values())
        return WeightReport(self._compression, size, size, 0.0)

    def _stored(self, array: np.ndarray) -> Value:
        self._sizes[xxhash.xxh3_128_digest(array.data)] = array.nbytes
        # The public API makes constants only as the operands of ops. The compiler drops this cast.
        return ai.cast(array, ai.TensorType(array.shape, array.dtype))
