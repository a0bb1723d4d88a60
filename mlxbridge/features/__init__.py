"""Front ends for models of audio and other signals."""

from mlxbridge.features.amplitude import band_power, envelope
from mlxbridge.features.spectrograms import mel_spectrogram, spectrogram

__all__ = ["band_power", "envelope", "mel_spectrogram", "spectrogram"]
