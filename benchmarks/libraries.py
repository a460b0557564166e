"""The same few verbs for each library, each on a non-blocking stream of its own.

`ready` waits for an array's contents, `finish` waits for everything and runs whatever checks are
due, and `release` gives cached memory back for the other columns to use.
"""

import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np

RTOL = 1e-5


def _device_and_stream():
    from cuda.core import Device

    import devarray  # noqa: F401  (installs the simulator, if that is asked for)

    device = Device()
    device.set_current()
    return device, device.create_stream()


def _compile(source):
    """The tests' way to launch kernels, which also works on the simulator."""
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from kernel_support import Kernels

    return Kernels(source)


def devarray():
    import devarray
    from devarray import DeviceArray, testing

    _, stream = _device_and_stream()

    def ready(array):
        array.data_ptr()
        return array

    return SimpleNamespace(
        stream=stream,
        compile=_compile,
        check_operation=testing.check_operation,
        upload=lambda host: DeviceArray.from_numpy(host, stream=stream),
        empty=lambda count: DeviceArray.empty(count, "f4", stream=stream),
        download=DeviceArray.to_numpy,
        write=DeviceArray.copy_from_host,
        from_dlpack=lambda obj: DeviceArray.from_dlpack(obj, stream=stream),
        assert_equal=testing.assert_array_equal,
        assert_close=lambda array, host: testing.assert_allclose(array, host, RTOL),
        ready=ready,
        finish=devarray.check,
        release=devarray.check,
    )


def _cupy_spellings(cp, stream, ready, finish, release):
    def write(array, host):
        if array.flags.c_contiguous:
            array.set(host)
        else:  # set() takes no strided target
            array[...] = cp.asarray(host)

    stream.use()
    return SimpleNamespace(
        cupy=cp,
        upload=cp.asarray,
        empty=lambda count: cp.empty(count, "f4"),
        download=lambda array: array.get(order="A"),
        write=write,
        from_dlpack=cp.from_dlpack,
        assert_equal=cp.testing.assert_array_equal,
        assert_close=lambda array, host: cp.testing.assert_allclose(array, host, RTOL),
        ready=ready,
        finish=finish,
        release=release,
    )


def devarray_cupy():
    import devarray.cupy as cp

    plain, stream = devarray(), cp.cuda.Stream(non_blocking=True)
    return _cupy_spellings(cp, stream, plain.ready, plain.finish, plain.release)


def cupy():
    import cupy as cp
    import cupy.testing

    stream = cp.cuda.Stream(non_blocking=True)

    def ready(array):
        stream.synchronize()
        return array

    release = cp.get_default_memory_pool().free_all_blocks
    return _cupy_spellings(cp, stream, ready, cupy.cuda.runtime.deviceSynchronize, release)


def torch():
    import torch

    if not torch.cuda.is_available():
        raise ImportError("this torch has no CUDA")
    stream = torch.cuda.Stream()
    torch.cuda.set_stream(stream)

    def ready(tensor):
        stream.synchronize()
        return tensor

    def download(tensor):
        return tensor.cpu().numpy()

    return SimpleNamespace(
        upload=lambda host: torch.from_numpy(host).cuda(),
        empty=lambda count: torch.empty(count, device="cuda"),
        download=download,
        write=lambda tensor, host: tensor.copy_(torch.from_numpy(host)),
        from_dlpack=torch.from_dlpack,
        assert_equal=lambda tensor, host: np.testing.assert_array_equal(download(tensor), host),
        assert_close=lambda tensor, host: np.testing.assert_allclose(download(tensor), host, RTOL),
        ready=ready,
        finish=torch.cuda.synchronize,
        release=torch.cuda.empty_cache,
    )


def plain_pool():
    device, stream = _device_and_stream()
    return SimpleNamespace(
        resource=device.memory_resource, stream=stream, finish=device.sync, release=device.sync
    )


def checked_pool():
    from devarray import CheckedMemoryResource, check

    _, stream = _device_and_stream()
    return SimpleNamespace(
        resource=CheckedMemoryResource(), stream=stream, finish=check, release=check
    )
