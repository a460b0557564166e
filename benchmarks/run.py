"""Time devarray beside CuPy and torch, and print a Markdown table with the ratios."""

import argparse
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import processes
from cuda.core import Device

import devarray

# heading: (function in libraries.py, DEVARRAY_CHECKS). Each column gets its own process.
COLUMNS = {
    "devarray": ("devarray", "on"),
    "checks off": ("devarray", "off"),
    "devarray.cupy": ("devarray_cupy", "on"),
    "CuPy": ("cupy", "on"),
    "torch": ("torch", "on"),
}
RATIOS = [("CuPy", "devarray"), ("CuPy", "devarray.cupy"), ("torch", "devarray")]


def column(name, checks, options):
    environment = os.environ | {"DEVARRAY_CHECKS": checks}
    script = Path(__file__).with_name("operations.py")
    arguments = [name, options.only, str(options.largest << 20), str(options.seconds)]
    output = subprocess.check_output([sys.executable, script, *arguments], env=environment)
    times = json.loads(output.splitlines()[-1])
    if times is None:
        print(f"{name} is not installed for this GPU, so its column is empty", file=sys.stderr)
        return {}
    for title, measure in processes.rows(name, environment):
        if re.search(options.only, title):
            times[title] = measure()
    return times


def show(seconds):
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{seconds * scale:.3g} {unit}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression for the rows to run")
    parser.add_argument("--largest", type=int, default=1024, help="the largest array, in MiB")
    parser.add_argument("--seconds", type=float, default=0.25, help="the time spent on each cell")
    options = parser.parse_args()
    simulated = devarray.simulator.installed_devices()
    if not devarray.is_available():
        sys.exit("there is no GPU; DEVARRAY_SIMULATE=1 tries the benchmark out without one")
    print(f"{Device().name}, {len(os.sched_getaffinity(0))} cores. A ratio above 1 is a win.")
    if simulated:
        print("These times are the simulator's and say nothing about a GPU.")

    times = {
        heading: {} if simulated and "devarray" not in name else column(name, checks, options)
        for heading, (name, checks) in COLUMNS.items()
    }
    headings = ["work", *COLUMNS, *(f"{theirs} / {ours}" for theirs, ours in RATIOS)]
    print(f"\n| {' | '.join(headings)} |\n|{' --- |' * len(headings)}")
    for title in dict.fromkeys(title for cells in times.values() for title in cells):
        row = {heading: cells.get(title) for heading, cells in times.items()}
        cells = [show(seconds) if seconds else "" for seconds in row.values()]
        cells += [f"{row[a] / row[b]:.2f}x" if row[a] and row[b] else "" for a, b in RATIOS]
        print(f"| {' | '.join([title, *cells])} |")


if __name__ == "__main__":
    main()
