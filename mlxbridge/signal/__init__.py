"""`scipy.signal` on MLX arrays: differentiable, fast on a GPU, and convertible to Core ML."""

from mlxbridge.signal.convolution import convolve, correlate, fftconvolve, oaconvolve
from mlxbridge.signal.density import coherence, csd, periodogram, welch
from mlxbridge.signal.fourier import hilbert, resample
from mlxbridge.signal.iir import biquad, lfilter, sosfilt
from mlxbridge.signal.resampling import decimate, resample_poly, upfirdn
from mlxbridge.signal.short_time import istft, spectrogram, stft
from mlxbridge.signal.trend import detrend
from mlxbridge.signal.zero_phase import filtfilt, fir_filtfilt, sosfiltfilt

__all__ = [
    "biquad",
    "coherence",
    "convolve",
    "correlate",
    "csd",
    "decimate",
    "detrend",
    "fftconvolve",
    "filtfilt",
    "fir_filtfilt",
    "hilbert",
    "istft",
    "lfilter",
    "oaconvolve",
    "periodogram",
    "resample",
    "resample_poly",
    "sosfilt",
    "sosfiltfilt",
    "spectrogram",
    "stft",
    "upfirdn",
    "welch",
]
