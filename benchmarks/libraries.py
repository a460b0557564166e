"""The same few verbs for each library, each on a non-blocking stream of its own.

`enter` prepares a thread, `ready` waits for an array's contents, `finish` waits for everything and
runs whatever checks are due, and `release` gives cached memory back for the other columns to use.
"""

from types import SimpleNamespace

import numpy as np

RTOL = 1e-5


def _device_and_stream():
    from cuda.core import Device

    import devarray  # noqa: F401  (installs the simulator, if that is asked for)

    device = Device()
    device.set_current()
    return device, device.create_stream()


def devarray():
    import devarray
    from devarray import DeviceArray, testing

    device, stream = _device_and_stream()

    def ready(array):
        array.data_ptr()
        return array

    return SimpleNamespace(
        stream=stream,
        upload=lambda host: DeviceArray.from_numpy(host, stream=stream),
        empty=lambda count: DeviceArray.empty(count, "f4", stream=stream),
        zeros=lambda count: DeviceArray.zeros(count, "f4", stream=stream),
        full=lambda count: DeviceArray.full(count // 2, 1.5, "f8", stream=stream),
        download=DeviceArray.to_numpy,
        write=DeviceArray.copy_from_host,
        fill=DeviceArray.fill,
        copy=DeviceArray.copy,
        from_dlpack=lambda obj: DeviceArray.from_dlpack(obj, stream=stream),
        from_interface=lambda obj: DeviceArray.from_cuda_array_interface(obj, stream=stream),
        assert_equal=testing.assert_array_equal,
        assert_close=lambda array, host: testing.assert_allclose(array, host, RTOL),
        enter=device.set_current,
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
        upload=cp.asarray,
        empty=lambda count: cp.empty(count, "f4"),
        zeros=lambda count: cp.zeros(count, "f4"),
        full=lambda count: cp.full(count // 2, 1.5, "f8"),
        arange=lambda count: cp.arange(count, dtype="f4"),
        download=lambda array: array.get(order="A"),
        write=write,
        fill=lambda array, value: array.fill(value),
        copy=lambda array: array.copy(),
        all_equal=lambda a, b: bool((a == b).all()),
        from_dlpack=cp.from_dlpack,
        from_interface=cp.asarray,
        assert_equal=cp.testing.assert_array_equal,
        assert_close=lambda array, host: cp.testing.assert_allclose(array, host, RTOL),
        enter=stream.use,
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
        zeros=lambda count: torch.zeros(count, device="cuda"),
        full=lambda count: torch.full((count // 2,), 1.5, dtype=torch.float64, device="cuda"),
        arange=lambda count: torch.arange(count, dtype=torch.float32, device="cuda"),
        download=download,
        write=lambda tensor, host: tensor.copy_(torch.from_numpy(host)),
        fill=torch.Tensor.fill_,
        copy=torch.Tensor.clone,
        all_equal=lambda a, b: bool((a == b).all()),
        from_dlpack=torch.from_dlpack,
        from_interface=lambda obj: torch.as_tensor(obj, device="cuda"),
        assert_equal=lambda tensor, host: np.testing.assert_array_equal(download(tensor), host),
        assert_close=lambda tensor, host: np.testing.assert_allclose(download(tensor), host, RTOL),
        enter=lambda: torch.cuda.set_stream(stream),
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
