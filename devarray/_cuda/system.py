"""What differs between Linux and Windows. It imports neither NumPy nor CUDA."""

import ctypes
import errno
import functools
import os
import re
import shlex
import sys
import time
from collections.abc import Callable

from devarray._errors import CudaError

_LONGEST_TIMER = 40 * 24 * 3600  # seconds; Windows counts milliseconds in 32 bits


def driver_is_installed() -> bool:
    """Whether there is a driver library, real or simulated. One that does not load raises."""
    # cuda.pathfinder will not do here: it reports a broken driver as an absent one.
    try:
        _load_driver()
    except FileNotFoundError:
        return False
    except OSError as error:
        raise CudaError(f"the CUDA driver does not load ({error}); reinstall it") from None
    return True


def start_timer(address: int, seconds: float) -> Callable[[], object]:
    """After `seconds`, set the 32-bit word at `address` to more than 1. Up to 16 bytes change.

    The system calls a C function that stores the time there, so it happens even while the GIL is
    held. Returns the function that cancels and frees the timer, to be called exactly once.
    """
    return _start_timer(address, min(seconds, _LONGEST_TIMER))


if sys.platform == "win32":
    import ctypes.util
    from ctypes import wintypes

    DRIVER_NAME = "nvcuda.dll"
    _WT_EXECUTEONLYONCE = 8
    _kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)

    @functools.cache
    def _load_driver() -> None:
        try:
            ctypes.CDLL(DRIVER_NAME, winmode=0)  # the search that cuda.bindings makes
        except FileNotFoundError:
            if path := ctypes.util.find_library(DRIVER_NAME):
                raise OSError(f"{path} needs a library that is missing") from None
            raise

    def _start_timer(address: int, seconds: float) -> Callable[[], object]:
        timer, milliseconds = wintypes.HANDLE(), wintypes.DWORD(round(seconds * 1000))
        call = _kernel32.GetSystemTime, ctypes.c_void_p(address)  # stores the year first
        if not _kernel32.CreateTimerQueueTimer(
            ctypes.byref(timer), None, *call, milliseconds, 0, _WT_EXECUTEONLYONCE
        ):
            raise ctypes.WinError(ctypes.get_last_error(), "cannot create a timer")
        wait_for_the_call = wintypes.HANDLE(-1)
        return lambda: _kernel32.DeleteTimerQueueTimer(None, timer, wait_for_the_call)

    def usable_cores() -> int:
        """The number of cores that this process may run on."""
        return os.cpu_count() or 1

    def quote_command(arguments: list[str]) -> str:
        """A command line for PowerShell. cmd reads it alike, unless it holds $, ` or %."""
        line = " ".join(map(_quote, arguments))
        return f"& {line}" if line.startswith('"') else line

    def _quote(word: str) -> str:
        # subprocess.list2cmdline quotes for programs, and leaves a shell's & | ; ( $ live.
        if re.fullmatch(r"-\w+|(--)?\w[\w./\\:=-]*", word):
            return word
        return '"' + re.sub("[$`\u201c-\u201e]", r"`\g<0>", word).replace('"', '""') + '"'

else:
    DRIVER_NAME = "libcuda.so.1"
    _SIGEV_THREAD = 2

    class _SigEvent(ctypes.Structure):
        _fields_ = (
            ("argument", ctypes.c_void_p),
            ("signal", ctypes.c_int),
            ("notify", ctypes.c_int),
            ("function", ctypes.c_void_p),
            ("rest", ctypes.c_char * 40),
        )

    @functools.cache
    def _load_driver() -> None:
        # ctypes.CDLL loses the loader's message where the locale's encoding is not UTF-8.
        libdl = ctypes.CDLL("libdl.so.2")
        libdl.dlopen.restype, libdl.dlerror.restype = ctypes.c_void_p, ctypes.c_char_p
        if libdl.dlopen(DRIVER_NAME.encode(), os.RTLD_NOW):
            return
        # In any language, the message starts with the file at fault and ends with the errno.
        message = os.fsdecode(libdl.dlerror())
        if message.startswith(DRIVER_NAME) and message.endswith(os.strerror(errno.ENOENT)):
            raise FileNotFoundError(message)
        raise OSError(message)

    def _start_timer(address: int, seconds: float) -> Callable[[], object]:
        librt = ctypes.CDLL("librt.so.1", use_errno=True)
        event = _SigEvent(address, 0, _SIGEV_THREAD, ctypes.cast(librt.time, ctypes.c_void_p))
        timer = ctypes.c_void_p()
        if librt.timer_create(time.CLOCK_MONOTONIC, ctypes.byref(event), ctypes.byref(timer)):
            raise OSError(ctypes.get_errno(), "cannot create a timer")
        delay = divmod(max(1, int(seconds * 1e9)), 10**9)  # a delay of 0 would disarm it
        librt.timer_settime(timer, 0, (ctypes.c_long * 4)(0, 0, *delay), None)
        return lambda: librt.timer_delete(timer)

    def usable_cores() -> int:
        """The number of cores that this process may run on."""
        return len(os.sched_getaffinity(0))

    def quote_command(arguments: list[str]) -> str:
        """A command line for a POSIX shell."""
        return shlex.join(arguments)
