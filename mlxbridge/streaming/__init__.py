"""Signal processing on chunks as they arrive. Each stage is a pure function of a chunk and a state."""

from mlxbridge.streaming.filters import lfilter, resample_poly, sosfilt
from mlxbridge.streaming.short_time import istft, mel_spectrogram, spectrogram, stft
from mlxbridge.streaming.stage import Stage, State, chain

__all__ = [
    "Stage",
    "State",
    "chain",
    "istft",
    "lfilter",
    "mel_spectrogram",
    "resample_poly",
    "sosfilt",
    "spectrogram",
    "stft",
]


def __dir__() -> list[str]:
    return __all__
