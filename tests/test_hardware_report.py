"""`./dev hardware`."""

import re
import sys
import time

import pytest
from support import HERE, run_child

sys.path.append(str(HERE.parent / "tools"))
import hardware


@pytest.mark.simulated
def test_it_carries_on_after_a_failure_and_says_that_it_was_simulated(tmp_path, monkeypatch):
    for name in ("DEVARRAY_SIMULATE", "PYTEST_DISABLE_PLUGIN_AUTOLOAD", "PYTEST_PLUGINS"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    (tmp_path / "test_fails.py").write_text("def test_only_mapped(): assert 0, '# a heading'")
    path = tmp_path / "report.md"
    options = "--report", path, "--rows", "check_op|^typical test, 4", "-k", "only_mapped"
    result = run_child(HERE.parent / "dev", "hardware", *options, tmp_path, VENV=sys.prefix)
    report = path.read_text("utf-8")
    assert result.returncode == 1, result.stderr
    assert re.findall("^#.*", report, re.M) == [
        "# devarray on hardware",
        "## What devarray assumes of the driver",
        "## The whole suite",
        "## The benchmark",
    ]
    parts = ["This run was on the simulator", "driver for CUDA", "Simulated GPU 0", "cuda-core 1"]
    parts += ["1 failed, 1 passed", "The whole suite: FAILED", r"\n\| check_operation of an"]
    parts += ["Strict checks", "The benchmark: passed"]
    assert re.search(".*".join(parts), report, re.S), report


def test_a_step_that_hangs_is_stopped_and_its_output_is_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "GRACE", 0.5)
    report = hardware.Report(tmp_path / "report.md")
    deaf = "import signal, time; signal.signal(2, signal.SIG_IGN); print('so far'); time.sleep(600)"
    start = time.monotonic()
    assert not report.step("Slow", [sys.executable, "-uc", deaf], 2)
    assert time.monotonic() - start < 300
    text = (tmp_path / "report.md").read_text("utf-8")
    assert "    so far\n" in text
    assert "**Slow: ran out of time**" in text
