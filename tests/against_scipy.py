"""Parity rows whose oracle is the SciPy function of the same name."""

from functools import partial

import numpy as np
import scipy.signal

import mlxbridge.signal
from mlxbridge.selftest.case import Case

KERNELS = ("cpu", "cuda", "metal")


def noise(shape):
    """The same for the same shape, whichever tests have run before."""
    return np.random.default_rng(shape).standard_normal(shape)


def complex_noise(shape):
    return noise(shape) + 1j * np.random.default_rng(0).standard_normal(shape)


def both(name, call, *inputs, **options):
    """`call(module, *inputs)` with our module against SciPy's."""
    return Case(name, partial(call, mlxbridge.signal), partial(call, scipy.signal), inputs, **options)
