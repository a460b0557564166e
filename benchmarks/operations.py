"""Time each operation for one library, in this process. run.py starts it once per column."""

import json
import re
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import libraries
import numpy as np

KIB, MIB = 1 << 10, 1 << 20
SIZES = [
    64,
    4 * KIB,
    33 * KIB + 4,
    300 * KIB + 12,
    MIB,
    3 * MIB + 28,
    16 * MIB,
    256 * MIB,
    1024 * MIB,
]
SMALL_AND_LARGE = [4 * KIB, 16 * MIB]


def typical_test(lib, host):
    arrays = lib.upload(host), lib.upload(host), lib.empty(host.size)
    for array in arrays:
        array.__cuda_array_interface__  # noqa: B018
    lib.download(arrays[2])


def in_threads(lib, host):
    pool = ThreadPoolExecutor(4)
    return lambda: list(pool.map(lambda _: typical_test(lib, host), range(100)))


def among_live_arrays(lib, host):
    live = [lib.empty(16) for _ in range(100_000)]
    return lambda: (typical_test(lib, host), live)


def upload(lib, host):
    return lambda: lib.ready(lib.upload(host))


def make(verb):
    def prepare(lib, host):
        create = getattr(lib, verb)
        return lambda: lib.ready(create(host.size))

    return prepare


def on_array(action):
    return lambda lib, host: partial(action, lib, lib.ready(lib.upload(host)), host)


def on_matrix(action):
    return lambda lib, host: on_array(action)(lib, host.reshape(-1, 16))


def write(lib, array, host):
    lib.write(array, host)
    lib.ready(array)


def assign(lib, host):
    target, source = lib.upload(host), lib.upload(host)
    return lambda: (target.__setitem__(..., source), lib.ready(target))


def upload_and_close(lib, host):
    # The other libraries have no close(); their arrays are just dropped.
    return lambda: getattr(lib.ready(lib.upload(host)), "close", bool)()


def only_interface(array):
    return SimpleNamespace(__cuda_array_interface__=array.__cuda_array_interface__)


# name: (sizes in bytes, function from (library, host array) to what is timed)
ROWS = {
    "typical test": ([4 * KIB, 100 * KIB], lambda lib, host: partial(typical_test, lib, host)),
    "100 typical tests on 4 threads": ([4 * KIB], in_threads),
    "typical test among 100,000 arrays": ([4 * KIB], among_live_arrays),
    "upload": (SIZES, upload),
    "download": (SIZES, on_array(lambda lib, a, host: lib.download(a))),
    "upload F order": (SMALL_AND_LARGE, lambda lib, host: upload(lib, host.reshape(16, -1).T)),
    "upload sliced": (SMALL_AND_LARGE, lambda lib, host: upload(lib, host.repeat(2)[::2])),
    "overwrite": (SIZES, on_array(write)),
    **{verb: (SIZES, make(verb)) for verb in ("empty", "zeros", "full")},
    "fill": (SIZES, on_array(lambda lib, a, host: (lib.fill(a, 2.0), lib.ready(a)))),
    "copy": (SIZES, on_array(lambda lib, a, host: lib.ready(lib.copy(a)))),
    "slice": ([4 * KIB], on_matrix(lambda lib, a, host: a[1:, ::2])),
    "reshape": ([4 * KIB], on_matrix(lambda lib, a, host: a.reshape(-1))),
    "transpose": ([4 * KIB], on_matrix(lambda lib, a, host: a.T)),
    "assign on the device": (SMALL_AND_LARGE, assign),
    "upload and close": (SMALL_AND_LARGE, upload_and_close),
    "read one element": (SMALL_AND_LARGE, on_array(lambda lib, a, host: lib.download(a[7]))),
    "read a column": (SMALL_AND_LARGE, on_matrix(lambda lib, a, host: lib.download(a[:, 3]))),
    "read every other": (SMALL_AND_LARGE, on_array(lambda lib, a, host: lib.download(a[::2]))),
    "write a column": (
        SMALL_AND_LARGE,
        on_matrix(lambda lib, a, host: write(lib, a[:, 3], host[:, 3])),
    ),
    "export interface": ([4 * KIB], on_array(lambda lib, a, host: a.__cuda_array_interface__)),
    "export DLPack": ([4 * KIB], on_array(lambda lib, a, host: a.__dlpack__(max_version=(1, 0)))),
    "import interface": (
        [4 * KIB],
        on_array(lambda lib, a, host: lib.from_interface(only_interface(a))),
    ),
    "import DLPack": ([4 * KIB], on_array(lambda lib, a, host: lib.from_dlpack(a))),
    "assert_array_equal": (
        SMALL_AND_LARGE,
        on_array(lambda lib, a, host: lib.assert_equal(a, host)),
    ),
    "assert_allclose": (SMALL_AND_LARGE, on_array(lambda lib, a, host: lib.assert_close(a, host))),
    "arange": (SMALL_AND_LARGE, make("arange")),
    "(a == b).all()": (SMALL_AND_LARGE, on_array(lambda lib, a, host: lib.all_equal(a, a))),
}
NEEDS = {"arange": "arange", "(a == b).all()": "all_equal"}


def measure(action, finish, seconds):
    """The median over five batches of the mean time. Each batch ends with the checks on release."""
    action()
    batches = []
    for _ in range(5):
        finish()
        count, start = 0, time.perf_counter()
        while not count or time.perf_counter() - start < seconds / 5:
            action()
            count += 1
        finish()
        batches.append((time.perf_counter() - start) / count)
    return statistics.median(batches)


def label(size):
    unit, name = next(pair for pair in ((MIB, "MiB"), (KIB, "KiB"), (1, "B")) if size >= pair[0])
    return f"{size // unit} {name}" + (f" + {size % unit} B" if size % unit else "")


def main(name, pattern, largest, seconds):
    try:
        lib = getattr(libraries, name)()
    except ImportError:
        return None
    times = {}
    for row, (sizes, prepare) in ROWS.items():
        for size in sizes if hasattr(lib, NEEDS.get(row, "upload")) else ():
            if size <= int(largest) and re.search(pattern, title := f"{row}, {label(size)}"):
                action = prepare(lib, np.arange(size // 4, dtype="f4"))
                times[title] = measure(action, lib.finish, float(seconds))
    return times


if __name__ == "__main__":
    print(json.dumps(main(*sys.argv[1:])))
