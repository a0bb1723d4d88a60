"""mlx-signal-processing."""

import importlib
from functools import partial
from unittest import mock

import mlx.core as mx
import numpy as np
import scipy.signal

from foreign_kernels.row import Row, normal

SIGNAL = "mlx_signal_processing"


def signal_rows():
    """The package's plain form is SciPy, to which it hands whatever its kernels do not take."""
    short, long, other = (np.array(x) for x in (normal(33, 300), normal(2, 5000), normal(2, 5000, seed=1)))
    sos, ba, taps = scipy.signal.butter(4, 0.3, output="sos"), scipy.signal.butter(2, 0.3), np.hanning(130)
    sos, taps = sos.astype(np.float32), taps.astype(np.float32)
    spectrum = scipy.signal.stft(long[0], nperseg=128)[2]
    wave = normal(2**18) + 1j * normal(2**18, seed=1)

    def three_pass_fft(module):
        # The package only takes this route from 2**21 points, which the emulator needs half a minute for.
        with mock.patch.object(module, "_digits", lambda _: (64, 64, 64)):
            return module.fft3_last(wave)

    def upfirdn_with_wide_indices(module):
        with mock.patch.object(module, "_fits_u32", lambda *_: False):
            return module.upfirdn_gpu(mx.array(long), mx.array(taps), 33, 32, 5000)

    def row(module, function, *args, **kwargs):
        def call(dispatch, _):
            package = importlib.import_module(SIGNAL)
            with package.config_context(dispatch=dispatch):
                return getattr(package, function)(*args, **kwargs)

        return Row(f"{SIGNAL}.{module}", partial(call, "mlx"), partial(call, "scipy"))

    return [
        row("_sosfilt_metal", "sosfilt", sos, short),
        row("_sosfilt_metal", "sosfilt", sos, long),
        row("_lfilter_metal", "lfilter", *ba, short),
        row("_lfilter_metal", "lfilter", *ba, long),
        row("_upfirdn_metal", "upfirdn", taps, short, 3, 2),
        row("_upfirdn_metal", "upfirdn", taps, long, 1, 16),
        Row(
            f"{SIGNAL}._upfirdn_metal",
            upfirdn_with_wide_indices,
            lambda _: scipy.signal.upfirdn(taps, long, 33, 32)[:, :5000],
        ),
        row("_stft_metal", "stft", long, nperseg=128),
        row("_stft_metal", "coherence", long, other, nperseg=128),
        row("_stft_metal", "istft", spectrum, nperseg=128),
        row("_stft_metal", "oaconvolve", long, taps[None], axes=1),
        row("_ola_metal", "oaconvolve", long, taps[None], axes=1),
        row("_peaks_metal", "find_peaks", long[0], prominence=1),
        Row(
            f"{SIGNAL}._fourstep_metal",
            three_pass_fft,
            lambda _: np.fft.fft(np.array(wave, np.complex128)),
        ),
    ]


ROWS = signal_rows()
