"""Stand-ins for cuda.core's `Program` and `launch`, which run kernels on the simulator.

NVRTC compiles to PTX, which needs no GPU, and `ptx` interprets that when the stream gets to it.
Only this module touches the simulator's internals. Tests import both from `kernel_support`.
"""

import contextlib
import ctypes
import functools
import hashlib
import math
import os
import warnings
from pathlib import Path

import numpy as np
import ptx
from cuda.bindings import nvrtc
from cuda.core import Buffer
from cuda.core import Program as RealProgram
from cuda.core._utils.cuda_utils import CUDAError

from devarray import simulator
from devarray.simulator._api import Entry, call
from devarray.simulator._memory import READ, READ_WRITE
from devarray.simulator._operands import access_from
from devarray.simulator._status import Refusal, Status, require

_CACHE = Path(__file__).resolve().parents[1] / ".ptx_cache"
_LARGEST_GRID, _LARGEST_BLOCK = (2**31 - 1, 65535, 65535), (1024, 1024, 64)
_MOST_THREADS, _MOST_SHARED_BYTES = 1024, 48 << 10
_Unbounded = ctypes.c_char * 2**62  # one type for all sizes, as ctypes is slow to make a type


class Program:
    def __init__(self, code, code_type, options=None):
        self._arguments = code, code_type, options

    def compile(self, target_type):
        return _ObjectCode(_compile(*self._arguments))


def _compile(*arguments):
    """PTX, kept on disk because each child process would spend a third of a second on it."""
    key = repr((arguments, nvrtc.nvrtcVersion()))
    path = _CACHE / f"{hashlib.sha256(key.encode()).hexdigest()[:16]}.ptx"
    with contextlib.suppress(OSError):
        return path.read_text("utf-8")
    # The warning is that the driver is too old for this PTX, but no driver will see it.
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        text = RealProgram(*arguments).compile("ptx").code.decode().rstrip("\0")
    with contextlib.suppress(OSError):
        _CACHE.mkdir(exist_ok=True)
        aside = path.with_suffix(f".{os.getpid()}")  # so that no other process reads half a file
        aside.write_text(text, "utf-8")
        aside.replace(path)
    return text


class _ObjectCode:
    def __init__(self, text):
        self.get_kernel = functools.cache(lambda name: _Kernel(text, name))


class _Kernel(ptx.Kernel):
    loaded = False


def launch(stream, config, kernel, *arguments):
    arguments = [_as_bytes(argument) for argument in arguments]
    given, wanted = list(map(len, arguments)), [t.itemsize for t in kernel.parameters.values()]
    # A GPU would read rubbish. Too many bytes are harmless, as when an int is given for an int32.
    if len(given) != len(wanted) or any(np.less(given, wanted)):
        raise TypeError(f"{kernel.name} takes arguments of {wanted} bytes, but was given {given}")
    words = stream.__cuda_stream__()[1], kernel, config.grid, config.block, config.shmem_size or 0
    if status := call(simulator._exports.driver, _LAUNCH, (*words, arguments)):
        raise CUDAError(f"CUDA_ERROR_{Status(status).name}: cuLaunchKernel failed")


def _as_bytes(argument):
    if isinstance(argument, Buffer):
        argument = int(argument.handle)
    if isinstance(argument, int):
        return (argument % 2**64).to_bytes(8, "little")
    if isinstance(argument, float | np.number | np.bool):
        return np.array(argument).tobytes()
    raise TypeError(f"a kernel's argument must be a number or a Buffer, not {type(argument)}")


def _enqueue(d, handle, kernel, grid, block, shared_size, arguments):
    stream = d.stream(int(handle))
    limits = zip(grid + block, _LARGEST_GRID + _LARGEST_BLOCK, strict=True)
    require(all(0 < size <= limit for size, limit in limits))
    require(math.prod(block) <= _MOST_THREADS)
    require(kernel.shared_size + shared_size <= _MOST_SHARED_BYTES)
    if not kernel.loaded:  # on a GPU, the first use of a kernel blocks while a stream is held
        d.scheduler.finish([work for s in d.scheduler.busy for work in s.queue if work.gate])
        kernel.loaded = True

    def run():
        memory_at = functools.partial(_memory_at, d, stream.context)
        try:
            kernel.run(grid, block, shared_size, arguments, memory_at)
        except ptx.IllegalAddress:
            raise Refusal(Status.ILLEGAL_ADDRESS) from None
        except ptx.MisalignedAddress:
            raise Refusal(Status.MISALIGNED_ADDRESS) from None

    d.captures.submit(stream, lambda s: s.enqueue(d.scheduler.unless_ruined(run)))


_LAUNCH = Entry("cuLaunchKernel", _enqueue, arity=6, narrow=[], needs_init=True, needs_health=True)


def _memory_at(d, context, address, writing):
    """The host's bytes behind `address`, up to the end of its allocation or mapping."""
    region = d.regions.find(address)
    needed = READ_WRITE if writing else READ
    if (region and not region.backed) or access_from(d, context, address, 1) < needed:
        raise ptx.IllegalAddress
    if region:
        size = region.address + region.capacity - address
    else:
        (mapping,) = d.virtual.mappings(address, 1)
        size = mapping.address + mapping.size - address
        address += mapping.memory.region.address - mapping.address
    return np.frombuffer(_Unbounded.from_address(address), "u1", size)
