"""Whether the garbage collector is at work.

It kills weak references, and so ends leases, before it runs finalizers that may still use the
arrays. Its callbacks here are C code, because Python code in one could swallow Ctrl-C.
"""

import functools
import gc
import threading
from collections import OrderedDict

# Each callback gets the phase, and a dictionary that is new for each call.
_phases: OrderedDict[str, object] = OrderedDict(start=None, stop=None)  # the current one is last
_here = threading.local()
gc.callbacks += [_phases.__setitem__, _phases.move_to_end, functools.partial(setattr, _here)]  # type: ignore[list-item]


def is_running() -> bool:
    return list(_phases)[-1] == "start"


def is_running_here() -> bool:
    return is_running() and getattr(_here, "start", None) is _phases["start"]
