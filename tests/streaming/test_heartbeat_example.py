import runpy
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "stream_heartbeats.py"


@pytest.mark.slow
def test_the_saved_detector_finds_the_beats_of_an_unseen_minute(tmp_path):
    pytest.importorskip("sleepecg")
    scores = runpy.run_path(str(EXAMPLE))["main"](tmp_path)
    assert scores["error"] < 1e-2 and scores["recall"] > 0.9 and scores["precision"] > 0.75
