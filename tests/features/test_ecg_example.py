import runpy
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
import scipy.signal
from parity import assert_close

import mlxbridge

EXAMPLE = Path(__file__).parents[2] / "examples" / "ecg.py"


def test_the_saved_pipeline_agrees_with_scipy_on_another_minute(tmp_path):
    sleepecg = pytest.importorskip("sleepecg")
    pytest.importorskip("matplotlib")
    example = runpy.run_path(str(EXAMPLE))
    assert example["main"](tmp_path)
    assert (tmp_path / "ecg.png").read_bytes().startswith(b"\x89PNG")

    ecg = sleepecg.get_toy_ecg()[0][-example["MINUTE"] :].astype(np.float64)
    clean = scipy.signal.resample_poly(scipy.signal.sosfiltfilt(example["BAND_PASS"], ecg), 100, 360)
    expected = scipy.signal.spectrogram(clean, 100, "hann", nperseg=512, noverlap=480)[2]
    for run in (example["pipeline"], mlxbridge.load(tmp_path / "ecg.mlpackage")):
        assert_close(run(mx.array(ecg, mx.float32))["power"], expected, 1e-4)
