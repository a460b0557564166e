"""Make the most of a short turn on a GPU, and write one Markdown report as it goes.

It checks what devarray assumes of the driver, then runs the whole suite, then the benchmark's
headline rows. It carries on after failures. Options that it does not know go to pytest.
"""

import argparse
import datetime
import importlib.util
import os
import platform
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
RULES = "tests/test_hardware_rules.py"
HEADLINE = (
    "whole small test|^typical test,|check_operation|^(up|down)load, (16|256) MiB|^assert.*16 MiB"
    "|matrix product|first download|with cuda_stream"
)
PACKAGES = (
    "cuda-.*|numpy|pytest.*|hypothesis|ml.dtypes|cupy.*|torch|jax|triton|numba.*"
    "|nvidia-cuda-nvrtc.*"
)
NO_GPU = 3
DESCRIBE = f"""
import devarray
from cuda.bindings import driver
from cuda.core import Device
if not devarray.is_available():
    raise SystemExit({NO_GPU})
major, minor = divmod(driver.cuDriverGetVersion()[1] // 10, 100)
print(f"devarray {{devarray.__version__}}, on a driver for CUDA {{major}}.{{minor}}")
for device in Device.get_all_devices():
    memory = driver.cuDeviceTotalMem(device.device_id)[1] >> 20
    print(f"{{device.name}}, compute capability {{device.arch}}, {{memory:,}} MiB")
"""
GRACE = 10  # seconds that an interrupted step gets to print its results


class Report:
    def __init__(self, path):
        self._file = path.open("w", encoding="utf-8", buffering=1)

    def say(self, text):
        print(text, file=self._file)
        print(text, flush=True)

    def run(self, command, seconds, *, as_text=True):
        """Copy a command's output here as it comes. Its exit status, or None if time ran out."""
        timers, stopped = [], threading.Event()
        with subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,
        ) as process:
            for delay, firmly in ((seconds - GRACE, False), (seconds, True)):
                timers.append(threading.Timer(max(0, delay), stop, (process, firmly, stopped)))
                timers[-1].start()
            try:
                for line in process.stdout:
                    # Indented, so that nothing in a traceback is taken for Markdown.
                    self.say(("    " * (as_text or line[0] != "|") + line).rstrip())
                process.wait()
            finally:
                for timer in timers:
                    timer.cancel()
                if process.poll() is None:
                    stop(process, True, stopped)
        return None if stopped.is_set() else process.returncode

    def step(self, title, command, seconds, **options):
        """Run one step under a heading. Whether it passed."""
        self.say(f"\n## {title}\n")
        start = time.monotonic()
        status = self.run(command, seconds, **options)
        verdict = {0: "passed", None: "ran out of time"}.get(status, f"FAILED (status {status})")
        self.say(f"\n**{title}: {verdict}** after {time.monotonic() - start:.0f} s.")
        return status == 0


def stop(process, firmly, stopped):
    """Interrupt a step, or else kill it with all its children."""
    stopped.set()
    if sys.platform == "win32":
        process.kill()  # a virtual environment's launcher takes its children with it
    elif firmly:
        os.killpg(process.pid, signal.SIGKILL)
    else:
        process.send_signal(signal.SIGINT)


def describe_machine(report):
    """Whether the run is on the simulator."""
    report.say("# devarray on hardware\n")
    python = [sys.executable, "-c", DESCRIBE]
    if subprocess.run(python, capture_output=True, timeout=60).returncode == NO_GPU:
        os.environ["DEVARRAY_SIMULATE"] = "2"
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    if simulated := os.environ.get("DEVARRAY_SIMULATE", "0") not in ("", "0"):
        report.say("**This run was on the simulator. It says nothing about a GPU.**\n")
    report.run(python, 60)
    for command in ("git describe --always --dirty", "nvidia-smi --version"):
        if shutil.which(command.split()[0]):
            report.run(command.split(), 2 * GRACE)
    versions = {each.name: each.version for each in metadata.distributions()}
    listed = sorted(f"{n} {v}" for n, v in versions.items() if re.fullmatch(PACKAGES, n.lower()))
    report.say(f"    {datetime.date.today()}, {platform.platform()}, {os.cpu_count()} cores")
    report.say(f"    Python {platform.python_version()}, {', '.join(listed)}")
    return simulated


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--report", type=Path, default=ROOT / "hardware-report.md")
    parser.add_argument("--minutes", type=float, default=9, help="for the whole run (9)")
    parser.add_argument("--rows", default=HEADLINE, help="a regular expression for the benchmark")
    options, for_pytest = parser.parse_known_args()
    if not 1 <= options.minutes <= 24 * 60:
        parser.error(f"--minutes is {options.minutes}; pass a number from 1 to 1440")
    deadline = time.monotonic() + 60 * options.minutes - GRACE
    try:
        report = Report(options.report)
    except OSError as error:
        parser.error(f"--report cannot be written: {error}")
    sys.stdout.reconfigure(errors="replace")
    os.chdir(ROOT)
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    os.environ.update(PYTHONPATH=path, PYTHONIOENCODING="utf-8", PYTHONUNBUFFERED="1")
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # the suite starts hundreds of processes

    def share(fraction):
        """Of the time that is left. What one step does not use goes to the next."""
        return (deadline - time.monotonic()) * fraction

    simulated = describe_machine(report)
    pytest = [sys.executable, "-m", "pytest", "-q", "-rfEs", "--tb=short", "--show-capture=no"]
    pytest += ["--color=no", "--continue-on-collection-errors", *for_pytest]
    workers = min(os.cpu_count() or 1, 16)
    if importlib.util.find_spec("xdist"):
        pytest += [f"-n{workers}", "--dist=worksteal"]
    # The simulated tests learn nothing from a GPU, and CI runs them.
    suite = [*pytest, f"--ignore={RULES}", "--deselect=tests/test_simulator.py::test_the_simulated"]
    benchmark = [sys.executable, "benchmarks/run.py", "--only", options.rows]
    benchmark += ["--largest", "0.1", "--seconds", "0"] if simulated else []
    passed = [
        report.step("What devarray assumes of the driver", [*pytest, RULES], share(0.2)),
        report.step("The whole suite", suite, share(0.65)),
        report.step("The benchmark", benchmark, share(1), as_text=False),
    ]
    print(f"\nThe report is {options.report}")
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
