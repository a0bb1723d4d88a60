"""The rows of `mlxbridge.features`."""

from mlxbridge.selftest.rows.row import Row, signals

BANDS = [(1, 4), (4, 8), (8, 13), (13, 30), (30, 100)]

ROWS = [
    Row("features.spectrogram, 512, hop 128", signals, lambda m, x: m.features.spectrogram(x, 512, 128)),
    Row(
        "features.mel_spectrogram, 400, hop 160, 80 mels",
        signals,
        lambda m, x: m.features.mel_spectrogram(x, 16000, 400, 160, 80),
    ),
    Row(
        "features.mfcc, 400, hop 160, 13 of 40",
        signals,
        lambda m, x: m.features.mfcc(x, 16000, 13, n_fft=400, hop_length=160, n_mels=40),
    ),
    # The logarithm of a band that holds one faint bin magnifies its rounding.
    Row(
        "features.fbank, 80 mels", signals, lambda m, x: m.features.fbank(x, num_mel_bins=80), tolerance=1e-4
    ),
    Row("features.band_power, 5 bands", signals, lambda m, x: m.features.band_power(x, 250, BANDS)),
    Row("features.envelope", signals, lambda m, x: m.features.envelope(x)),
]
