"""Time devarray beside its alternatives, and print Markdown tables with the ratios, row by row."""

import argparse
import contextlib
import math
import os
import re
import shutil
import sys
from typing import NamedTuple

import operations
import processes
from cuda.core import Device
from worker import Worker

import devarray
from devarray import simulator


class Column(NamedTuple):
    library: str  # a function in libraries.py
    checks: str = "on"
    launcher: tuple[str, ...] = ()
    needs_gpu: bool = False
    times_processes: bool = True

    @property
    def environment(self):
        return os.environ | {"DEVARRAY_CHECKS": self.checks}


class Table(NamedTuple):
    caption: str
    columns: dict[str, Column]
    ratios: list[tuple[str, str]]
    rows: list


def tables():
    yield Table(
        "Arrays. A ratio above 1 is a win.",
        {
            "devarray": Column("devarray"),
            "checks off": Column("devarray", "off", times_processes=False),
            "devarray.cupy": Column("devarray_cupy"),
            "CuPy": Column("cupy", needs_gpu=True),
            "torch": Column("torch", needs_gpu=True),
        },
        [("CuPy", "devarray"), ("CuPy", "devarray.cupy"), ("torch", "devarray")],
        operations.ARRAYS + processes.ARRAYS,
    )
    yield Table(
        "Strict checks. A ratio is a cost: lower is better.",
        {
            "default": Column("devarray"),
            "strict": Column("devarray", "strict"),
            "compute-sanitizer": Column("devarray", "off", ("compute-sanitizer",), needs_gpu=True),
        },
        [("strict", "default"), ("compute-sanitizer", "default")],
        operations.PRODUCTS + operations.TYPICAL,
    )
    yield Table(
        "A library's own memory. A ratio is a cost: lower is better.",
        {"plain pool": Column("plain_pool"), "CheckedMemoryResource": Column("checked_pool")},
        [("CheckedMemoryResource", "plain pool")],
        operations.SCRATCH,
    )


def progress(text):
    if sys.stderr.isatty():
        width = shutil.get_terminal_size().columns - 1
        print(f"\r{text[:width]:{width}}", end="\r", file=sys.stderr, flush=True)


def say(line):
    progress("")
    print(line, flush=True)


def start_workers(columns, simulated, stack):
    """A process for each column that can run here. The others are named, with the reason."""
    workers, reasons = {}, {}
    for heading, column in columns.items():
        if simulated and column.needs_gpu:
            reasons[heading] = "it needs a real GPU"
        elif column.launcher and not shutil.which(column.launcher[0]):
            reasons[heading] = f"{column.launcher[0]} is not on the PATH"
        else:
            worker = Worker(column.library, column.environment, column.launcher)
            workers[heading] = stack.enter_context(contextlib.closing(worker))
    for heading, worker in workers.items():
        progress(f"starting {heading}")
        try:
            reasons[heading] = worker.missing
        except ChildProcessError:
            sys.exit(f"the {heading} column failed to start")
    for heading, reason in reasons.items():
        if reason:
            say(f"There is no {heading} column: {reason}.")
    return {heading: worker for heading, worker in workers.items() if not reasons[heading]}


def time_cell(row, column, worker, options):
    """Seconds; None if the row does not apply, and NaN if it failed."""
    try:
        if isinstance(row, operations.Operation):
            return worker.time(row.title, options.seconds)
        if column.times_processes:
            return processes.measure(row, column.library, column.environment, options.repeats)
    except (BrokenPipeError, ChildProcessError):
        return math.nan
    return None


def show_time(seconds):
    if seconds is None or math.isnan(seconds):
        return "" if seconds is None else "failed"
    seconds = float(f"{seconds:.3g}")
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{seconds * scale:.3g} {unit}"


def show_ratio(first, second):
    return f"{first / second:.2f}x" if first and second and not math.isnan(first + second) else ""


def run_table(table, options, simulated):
    """Whether every cell ran."""
    succeeded = True
    with contextlib.ExitStack() as stack:
        say(f"\n{table.caption}")
        workers = start_workers(table.columns, simulated, stack)
        ratios = [pair for pair in table.ratios if set(pair) <= set(workers)]
        headings = ["work", *workers, *map(" / ".join, ratios), "why it may lose"]
        say(f"\n| {' | '.join(headings)} |\n|{' --- |' * len(headings)}")
        for number, row in enumerate(table.rows, 1):
            times = {}
            for heading, worker in workers.items():
                progress(f"[{number}/{len(table.rows)}] {heading}: {row.title}")
                times[heading] = time_cell(row, table.columns[heading], worker, options)
            cells = [*map(show_time, times.values())]
            cells += [show_ratio(times[first], times[second]) for first, second in ratios]
            say(f"| {' | '.join([row.title, *cells, row.handicap])} |")
            succeeded &= "failed" not in cells
    return succeeded


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression for the rows to run")
    parser.add_argument("--largest", type=float, help="the largest array, in MiB (256)")
    parser.add_argument("--seconds", type=float, help="the least time spent on a cell (0.05)")
    parser.add_argument(
        "--full",
        action="store_true",
        help="arrays up to 1 GiB, 0.25 s a cell, and each process three times",
    )
    options = parser.parse_args()
    largest, seconds, options.repeats = (1024, 0.25, 3) if options.full else (256, 0.05, 1)
    options.largest = largest if options.largest is None else options.largest
    options.seconds = seconds if options.seconds is None else options.seconds
    if not 0 <= options.seconds < math.inf:
        parser.error(f"--seconds is {options.seconds}; pass a finite number that is 0 or more")
    try:
        options.only = re.compile(options.only)
    except re.error as error:
        parser.error(f"--only {options.only!r} is not a regular expression: {error}")
    return options


def main():
    options, simulated = parse_options(), simulator.installed_devices()

    def wanted(row):
        return row.size <= options.largest * operations.MIB and options.only.search(row.title)

    chosen = [
        table._replace(rows=rows)
        for table in tables()
        if (rows := list(filter(wanted, table.rows)))
    ]
    if not chosen:
        sys.exit("no row matches; widen --only, raise --largest, or add --full")
    if not devarray.is_available():
        sys.exit("there is no GPU; DEVARRAY_SIMULATE=1 tries the benchmark out without one")
    sys.stdout.reconfigure(encoding="utf-8")
    say(f"devarray {devarray.__version__}, {Device().name}, {os.cpu_count()} cores.")
    if simulated:
        say("These times are the simulator's and say nothing about a GPU.")
    if not all([run_table(table, options, simulated) for table in chosen]):
        sys.exit("some cells failed; their errors are above")


if __name__ == "__main__":
    main()
