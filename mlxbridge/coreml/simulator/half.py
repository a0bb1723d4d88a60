"""Float16 values held as float32, which NumPy computes with many times faster.

NumPy's own casts go element by element. These take a few vectorised passes over pieces that stay in cache.
"""

import numpy as np

_PIECE = 1 << 16
_WORTH_IT = 1 << 11
_EXPONENT_GAP = np.float32(2.0**112)  # from float16's largest exponent to float32's


def rounded(x: np.ndarray) -> np.ndarray:
    """`x` rounded to the nearest float16, ties to even, infinite past 65504; as float32."""
    if x.size < _WORTH_IT or x.dtype != np.float32:
        return x.astype(np.float16).astype(np.float32)
    source, result = x.reshape(-1), np.empty(x.size, np.float32)
    scratch = np.empty(min(x.size, _PIECE), np.int32)
    for start in range(0, x.size, _PIECE):
        piece, out = source[start : start + _PIECE], result[start : start + _PIECE]
        bits = scratch[: piece.size]
        # Adding and removing 1.5 · 2^(exponent + 13) drops the 13 bits that float16 lacks.
        np.bitwise_and(piece.view(np.int32), 0x7F800000, out=bits)
        bits.clip(np.int32(113 << 23), np.int32(143 << 23), out=bits)
        bits += (13 << 23) | (1 << 22)
        np.add(piece, bits.view(np.float32), out=out)
        out -= bits.view(np.float32)
        out *= _EXPONENT_GAP
        out *= 1 / _EXPONENT_GAP
        np.bitwise_and(piece.view(np.int32), -(1 << 31), out=bits)  # zeros keep their sign
        np.bitwise_or(out.view(np.int32), bits, out=out.view(np.int32))
    return result.reshape(x.shape)


def widened(x: np.ndarray) -> np.ndarray:
    """A float16 array as float32; any other array unchanged."""
    if x.dtype != np.float16:
        return x
    if x.size < _WORTH_IT:
        return x.astype(np.float32)
    source, result = x.reshape(-1), np.empty(x.size, np.float32)
    for start in range(0, x.size, _PIECE):
        piece, out = source[start : start + _PIECE], result[start : start + _PIECE]
        if (piece.view(np.int16) & 0x7C00).max() == 0x7C00:  # infinities and NaNs do not scale
            out[:] = piece
            continue
        bits = out.view(np.int32)
        bits[:] = piece.view(np.int16)
        bits <<= 13
        bits &= ~0x70000000
        out *= _EXPONENT_GAP
    return result.reshape(x.shape)
