"""`make gpu-check`, at a small size on the CPU."""

import json

import pytest

from experiments.gpu.check import run_checks
from experiments.gpu.workspace import SMALL_PLAN


def run_small_checks(directory, pattern):
    has_passed = run_checks(SMALL_PLAN, "cpu", directory / "results.json", pattern)
    results = json.loads((directory / "results.json").read_text())["checks"]
    assert [result["error"] for result in results.values() if "error" in result] == []
    assert has_passed
    return results


def test_correctness_checks_pass(tmp_path):
    results = run_small_checks(tmp_path, "^(resume|fast)")
    assert list(results) == ["resume", "fast bf16-mixed"]
    assert len(results["fast bf16-mixed"]["losses"]) == 2


@pytest.mark.large
def test_timings_measure_both_sides(tmp_path):
    results = run_small_checks(tmp_path, "^(time|abus)")
    for name in ("time yolo11n epoch", "time unet epoch"):
        eager, peer = results[name]["eager"], results[name]["peer"]
        assert min(eager["seconds"], peer["seconds"]) > 0.01
        assert eager["ratio"] == pytest.approx(peer["seconds"] / eager["seconds"])
    assert results["time prediction"]["4 files"]["peer_seconds"] > 0.5
