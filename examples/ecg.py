"""Filter, resample and analyse a real ECG, plot it, then save the same pipeline as a Core ML package.

pip install '.[examples]' && python examples/ecg.py [OUTPUT_FOLDER]
"""

import sys
from pathlib import Path

import matplotlib.pyplot as plt
import mlx.core as mx
import numpy as np
from scipy.signal import butter
from sleepecg import get_toy_ecg

import mlxbridge
from mlxbridge import signal

RECORDED_HZ, ANALYSED_HZ = 360, 100
MINUTE = 60 * RECORDED_HZ
BAND_PASS = butter(4, [0.5, 40], "bandpass", fs=RECORDED_HZ, output="sos")


def pipeline(ecg: mx.array) -> dict[str, mx.array]:
    """Remove baseline wander and mains hum, resample, and find the power at each time and frequency."""
    clean = signal.resample_poly(signal.sosfiltfilt(BAND_PASS, ecg), ANALYSED_HZ, RECORDED_HZ)
    hertz, seconds, power = signal.spectrogram(clean, ANALYSED_HZ, "hann", nperseg=512, noverlap=480)
    return {"clean": clean, "hertz": hertz, "seconds": seconds, "power": power}


def plot(ecg: mx.array, path: Path) -> None:
    result = {name: np.array(values) for name, values in pipeline(ecg).items()}
    figure, (trace, image) = plt.subplots(2, figsize=(10, 6), layout="constrained")
    trace.plot(np.arange(ecg.size) / RECORDED_HZ, np.array(ecg), color="0.7", label="recorded")
    trace.plot(np.arange(result["clean"].size) / ANALYSED_HZ, result["clean"], label="filtered, resampled")
    trace.set(xlim=(10, 20), xlabel="seconds", ylabel="mV")
    trace.legend()
    mesh = image.pcolormesh(result["seconds"], result["hertz"], 10 * np.log10(result["power"]), vmin=-60)
    image.set(ylim=(0, 25), xlabel="seconds", ylabel="Hz")
    figure.colorbar(mesh, label="dB re 1 mV²/Hz")
    figure.savefig(path, dpi=120)


def main(folder: Path) -> bool:
    folder.mkdir(parents=True, exist_ok=True)
    ecg = mx.array(get_toy_ecg()[0], mx.float32)
    first, second = ecg[:MINUTE], ecg[MINUTE : 2 * MINUTE]
    plot(first, folder / "ecg.png")
    mlxbridge.convert(pipeline, first).save(folder / "ecg.mlpackage")
    print(f"Wrote ecg.png and ecg.mlpackage in {folder}. On a minute that it was not traced with:")
    report = mlxbridge.verify(mlxbridge.load(folder / "ecg.mlpackage"), pipeline, second)
    print(report)
    return report.ok


if __name__ == "__main__":
    sys.exit(0 if main(Path(sys.argv[1] if len(sys.argv) > 1 else ".")) else 1)
