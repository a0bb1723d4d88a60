"""`scipy.signal` on MLX arrays: differentiable, fast on a GPU, and convertible to Core ML."""

from mlxbridge.signal.fir.convolution import convolve, correlate, fftconvolve, oaconvolve
from mlxbridge.signal.fir.resampling import decimate, resample_poly, upfirdn
from mlxbridge.signal.fir.smoothing import savgol_filter
from mlxbridge.signal.iir.causal import biquad, lfilter, sosfilt
from mlxbridge.signal.iir.varying import sosfilt_varying
from mlxbridge.signal.iir.zero_phase import filtfilt, fir_filtfilt, sosfiltfilt
from mlxbridge.signal.spectral.density import coherence, csd, periodogram, welch
from mlxbridge.signal.spectral.fourier import hilbert, resample
from mlxbridge.signal.spectral.short_time import istft, spectrogram, stft
from mlxbridge.signal.spectral.trend import detrend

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
    "savgol_filter",
    "sosfilt",
    "sosfilt_varying",
    "sosfiltfilt",
    "spectrogram",
    "stft",
    "upfirdn",
    "welch",
]


def __dir__() -> list[str]:
    return __all__
