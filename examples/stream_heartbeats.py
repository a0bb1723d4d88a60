"""Train a heartbeat detector with its filter, convert both, and stream a real ECG through the saved package.

pip install '.[examples]' && python examples/stream_heartbeats.py [OUTPUT_FOLDER]

The ECG is five minutes of record 208 of the MIT-BIH Arrhythmia Database. The beats that the model learns
from, and is scored against, are those that SleepECG's detector finds.
"""

import sys
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
from scipy.signal import butter
from sleepecg import detect_heartbeats, get_toy_ecg

import mlxbridge
from mlxbridge import features, signal, streaming

RECORDED_HZ, ANALYSED_HZ, FRAMES_HZ = 360, 100, 50
SPECTRA = {"n_fft": 32, "hop_length": ANALYSED_HZ // FRAMES_HZ, "center": True, "log": True, "floor": 1e-2}
HIGH_PASS = butter(2, 0.5, "high", fs=RECORDED_HZ, output="sos")
CHUNK = RECORDED_HZ // 10
TRAINING_SECONDS, CLIP_SECONDS = 240, 4
NEAR = 0.05  # seconds from a beat, within which a frame counts as one


class Detector(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.sos = mx.array(butter(2, 30, fs=ANALYSED_HZ, output="sos"))
        self.head = nn.Sequential(nn.Linear(SPECTRA["n_fft"] // 2 + 1, 32), nn.ReLU(), nn.Linear(32, 1))

    def __call__(self, ecg: mx.array) -> mx.array:
        """Whole clips to a logit for each frame."""
        slower = signal.resample_poly(signal.sosfilt(HIGH_PASS, ecg), ANALYSED_HZ, RECORDED_HZ, axis=-1)
        return self.head(features.spectrogram(signal.sosfilt(self.sos, slower), **SPECTRA))

    def as_stage(self) -> streaming.Stage:
        """The same, a chunk at a time."""
        return streaming.chain(
            streaming.sosfilt(HIGH_PASS),
            streaming.resample_poly(ANALYSED_HZ, RECORDED_HZ),
            streaming.sosfilt(self.sos),
            streaming.spectrogram(**SPECTRA),
            self.head,
        )


def distances(times: np.ndarray, beats: np.ndarray) -> np.ndarray:
    """From each time to the nearest beat."""
    return np.abs(times[..., None] - beats).min(axis=-1)


def train(ecg: np.ndarray, beats: np.ndarray, steps: int = 400) -> Detector:
    mx.random.seed(0)
    random = np.random.default_rng(0)
    model = Detector()
    optimizer = optim.Adam(optim.cosine_decay(1e-2, steps))

    def loss(clips: mx.array, labels: mx.array) -> mx.array:
        return nn.losses.binary_cross_entropy(model(clips)[..., 0], labels)

    for _ in range(steps):
        starts = random.integers(len(ecg) - CLIP_SECONDS * RECORDED_HZ, size=(8, 1))
        clips = ecg[starts + np.arange(CLIP_SECONDS * RECORDED_HZ)]
        times = starts / RECORDED_HZ + np.arange(CLIP_SECONDS * FRAMES_HZ + 1) / FRAMES_HZ
        labels = distances(times, beats) < NEAR
        _, gradients = nn.value_and_grad(model, loss)(mx.array(clips), mx.array(labels, mx.float32))
        optimizer.update(model, gradients)
        mx.eval(model, optimizer.state)
    return model.eval()


def stream(path: Path, stage: streaming.Stage, ecg: np.ndarray) -> np.ndarray:
    """The logits that the saved package gives, a tenth of a second at a time."""
    program, state, logits = mlxbridge.load(path), stage.init(), []
    for chunk in ecg.reshape(-1, CHUNK):
        y, state = program(mx.array(chunk), state)
        logits.append(np.array(y[:, 0]))
    return np.concatenate(logits)[stage.delay :]


def beats_in(logits: np.ndarray) -> np.ndarray:
    """The middle of each run of positive frames, in seconds."""
    edges = np.flatnonzero(np.diff(logits > 0, prepend=False, append=False))
    return (edges.reshape(-1, 2).mean(axis=1) - 0.5) / FRAMES_HZ


def main(folder: Path) -> dict[str, float]:
    ecg = get_toy_ecg()[0]
    beats = detect_heartbeats(ecg, RECORDED_HZ) / RECORDED_HZ
    seen, unseen = np.split(ecg.astype(np.float32), [TRAINING_SECONDS * RECORDED_HZ])
    model = train(seen, beats)

    stage, path = model.as_stage(), folder / "heartbeats.mlpackage"
    folder.mkdir(parents=True, exist_ok=True)
    mlxbridge.convert(stage, mx.array(seen[:CHUNK]), stage.init()).save(path)
    logits = stream(path, stage, unseen)

    whole = np.array(model(mx.array(unseen)))[: len(logits), 0]
    found = beats_in(logits)
    expected = beats[beats > TRAINING_SECONDS] - TRAINING_SECONDS
    scores = {
        "error": np.abs(logits - whole).max() / np.abs(whole).max(),
        "recall": np.mean(distances(expected, found) < 2 * NEAR),
        "precision": np.mean(distances(found, expected) < 2 * NEAR),
    }
    print(
        f"Wrote {path}. It lags by {stage.delay / FRAMES_HZ:.2f} s. On a minute that it was not trained on:"
    )
    print(f"  streamed, it is within {scores['error']:.0e} of the model's one call on the whole minute")
    print(f"  it finds {scores['recall']:.0%} of the {len(expected)} beats that SleepECG's detector does")
    print(f"  that detector finds {scores['precision']:.0%} of its {len(found)}")
    return scores


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "."))
