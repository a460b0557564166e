"""One column's process. It loads its library once, then times each operation that it is sent."""

import functools
import json
import statistics
import subprocess
import sys
import time
import traceback

import libraries
import numpy as np
import operations

_REPLY = "reply: "  # libraries and compute-sanitizer also write to standard output
_BATCHES = 5


class Worker:
    """The other end. `missing` says why the library did not load, or is empty."""

    def __init__(self, library, environment, launcher=()):
        self._process = subprocess.Popen(
            [*launcher, sys.executable, __file__, library],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            errors="replace",
        )

    @functools.cached_property
    def missing(self):
        return self._reply()

    def time(self, title, seconds):
        """Seconds for one call; None if the library has no such operation."""
        print(json.dumps([title, seconds]), file=self._process.stdin, flush=True)
        return self._reply()

    def close(self):
        self._process.communicate()

    def _reply(self):
        for line in self._process.stdout:
            if line.startswith(_REPLY):
                if (reply := json.loads(line.removeprefix(_REPLY))) is False:
                    break
                return reply
        raise ChildProcessError("the worker failed")


@functools.cache
def host_array(size):
    return np.arange(size // 4, dtype="f4")


def measure(action, finish, seconds):
    """The median over the batches of the mean time. Each batch ends with the checks on release."""
    action()
    batches = []
    for _ in range(_BATCHES):
        finish()
        count, start = 0, time.perf_counter()
        while not count or time.perf_counter() - start < seconds / _BATCHES:
            action()
            count += 1
        finish()
        batches.append((time.perf_counter() - start) / count)
    return statistics.median(batches)


def _time(lib, title, seconds):
    operation = operations.BY_TITLE[title]
    if not hasattr(lib, operation.verb):
        return None
    result = measure(operation.prepare(lib, host_array(operation.size)), lib.finish, seconds)
    lib.release()
    return result


def _serve(library):
    def reply(value):
        print(f"\n{_REPLY}{json.dumps(value)}", flush=True)

    try:
        lib = getattr(libraries, library)()
    except ImportError as error:
        return reply(str(error))
    reply("")
    for line in sys.stdin:
        try:
            reply(_time(lib, *json.loads(line)))
        except Exception:  # one cell, out of memory perhaps, must not cost the column
            traceback.print_exc()
            reply(False)


if __name__ == "__main__":
    _serve(sys.argv[1])
