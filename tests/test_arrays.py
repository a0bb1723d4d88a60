import mlx.core as mx
import numpy as np
import pytest

from mlxbridge.arrays import as_float


@pytest.mark.parametrize(
    ("given", "dtype"),
    [
        ("f4", mx.float32),
        ("f2", mx.float16),
        ("f8", mx.float32),
        (">f4", mx.float32),
        ("i8", mx.float32),
        ("c16", mx.complex64),
    ],
)
def test_any_numpy_view_is_taken(given, dtype):
    view = np.arange(12).astype(given).reshape(3, 4)[::-1, ::2].T
    result = as_float(view, "x", allow_complex=True)
    assert (result.dtype, result.tolist()) == (dtype, view.tolist())


def test_what_is_not_real_numbers_is_named():
    with pytest.raises(TypeError, match="gain must hold numbers"):
        as_float(["loud"], "gain")
    with pytest.raises(TypeError, match="gain must be real"):
        as_float(mx.array(1j), "gain")
