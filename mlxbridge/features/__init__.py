"""Front ends for models of audio and other signals."""

from mlxbridge.features.amplitude import band_power, envelope
from mlxbridge.features.cepstrum import mfcc
from mlxbridge.features.kaldi import fbank
from mlxbridge.features.mel import mel_filters
from mlxbridge.features.spectrograms import mel_spectrogram, spectrogram

__all__ = ["band_power", "envelope", "fbank", "mel_filters", "mel_spectrogram", "mfcc", "spectrogram"]


def __dir__() -> list[str]:
    return __all__
