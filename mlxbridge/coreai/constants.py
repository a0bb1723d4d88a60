"""Constants as Core AI stores them. Its compiler keeps one copy of equal ones, for all the functions."""

from collections.abc import Iterable

import numpy as np
import xxhash

from mlxbridge.coreai.ops import Value, ai
from mlxbridge.coreai.vocabulary import narrow_codes
from mlxbridge.formats import Compression, WeightReport
from mlxbridge.lowering import Lowered, expr
from mlxbridge.lowering.expr import Var
from mlxbridge.weights.blobs import NUMPY_TYPES, Blob
from mlxbridge.weights.encodings import PALETTE, Encoding, dense, encoding_of


class Constants:
    def __init__(self, functions: Iterable[Lowered], compression: Compression | None) -> None:
        self._compression = compression
        self._digests: set[bytes] = set()
        self._stored_bytes = 0
        self._saved_bytes = 0
        self._error = 0.0
        ops = (x for lowered in functions for x in expr.reached(lowered.outputs))
        self._table_shapes = {x.x.shape for x in ops if x.op == "gather" and x.x.is_constant}

    def is_transposed(self, weight: Var) -> bool:
        """Whether to store a linear layer's weight as [inputs, outputs], in which float32 is fastest.

        One that may also be an embedding stays as that is, to be stored once.
        """
        return weight.dtype == "fp32" and not self._compression and weight.shape not in self._table_shapes

    def transposed(self, weight: Var) -> Value:
        return self._stored(np.ascontiguousarray(dense(weight).data.T))

    def value(self, x: Var, channel_axis: int = 0) -> Value:
        encoding = encoding_of(x, self._compression, channel_axis)
        if encoding is None:
            return self._stored(dense(x).data)
        before = self._stored_bytes
        value = self._expanded(encoding)
        if added := self._stored_bytes - before:
            self._saved_bytes += x.size * np.dtype(NUMPY_TYPES[x.dtype]).itemsize - added
        self._error = max(self._error, encoding.error)
        return value

    def report(self) -> WeightReport:
        size = self._stored_bytes
        return WeightReport(self._compression, size, size + self._saved_bytes, self._error)

    def _expanded(self, part: Blob | Encoding) -> Value:
        if isinstance(part, Blob):
            if part.data.size != np.prod(part.shape):
                raise narrow_codes(f"weights of {part.dtype}")
            return self._stored(part.data.reshape(part.shape))
        if part.op == PALETTE:
            indices, table = self._expanded(part.parts["indices"]), self._expanded(part.parts["lut"])
            return ai.lut_to_dense(indices, table, np.array(0, np.int16))
        codes = self._expanded(part.parts["data"])
        scale, offset = part.parts["scale"], part.parts.get("offset")
        assert isinstance(scale, Blob) and not isinstance(offset, Encoding)
        # Core AI's offset before the scale is one of the codes, so ours is added after it.
        bias = np.zeros_like(scale.data) if offset is None else self._stored(-offset.data * scale.data)
        zeros = np.zeros(scale.shape, codes.type.dtype.numpy)
        return ai.blockwise_shift_scale(codes, self._expanded(scale), zeros, bias)

    def _stored(self, array: np.ndarray) -> Value:
        if (digest := xxhash.xxh3_128_digest(array.data)) not in self._digests:
            self._digests.add(digest)
            self._stored_bytes += array.nbytes
        # The public API makes constants only as the operands of ops. The compiler drops this cast.
        return ai.cast(array, ai.TensorType(array.shape, array.dtype))
