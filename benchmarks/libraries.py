"""The same few verbs for each library. Every verb returns with its data ready to use."""

from types import SimpleNamespace

import numpy as np


def devarray():
    from cuda.core import Device

    import devarray
    from devarray import DeviceArray, testing

    Device().set_current()
    stream = Device().create_stream()

    def ready(array):
        array.data_ptr()
        return array

    return SimpleNamespace(
        upload=lambda host: DeviceArray.from_numpy(host, stream=stream),
        empty=lambda count: DeviceArray.empty(count, "f4", stream=stream),
        zeros=lambda count: DeviceArray.zeros(count, "f4", stream=stream),
        full=lambda count: DeviceArray.full(count, 1.5, "f8", stream=stream),
        download=DeviceArray.to_numpy,
        write=DeviceArray.copy_from_host,
        fill=DeviceArray.fill,
        copy=DeviceArray.copy,
        from_dlpack=DeviceArray.from_dlpack,
        from_interface=DeviceArray.from_cuda_array_interface,
        assert_equal=testing.assert_array_equal,
        assert_close=testing.assert_allclose,
        ready=ready,
        finish=devarray.check,
    )


def _cupy_spellings(cp, ready, finish):
    return SimpleNamespace(
        upload=cp.asarray,
        empty=lambda count: cp.empty(count, "f4"),
        zeros=lambda count: cp.zeros(count, "f4"),
        full=lambda count: cp.full(count, 1.5, "f8"),
        arange=lambda count: cp.arange(count, dtype="f4"),
        download=lambda array: array.get(order="A"),
        write=lambda array, host: (
            array.set(host)
            if array.flags.c_contiguous
            else array.__setitem__(..., cp.asarray(host))
        ),
        fill=lambda array, value: array.fill(value),
        copy=lambda array: array.copy(),
        all_equal=lambda a, b: bool((a == b).all()),
        from_dlpack=cp.from_dlpack,
        from_interface=cp.asarray,
        assert_equal=cp.testing.assert_array_equal,
        assert_close=cp.testing.assert_allclose,
        ready=ready,
        finish=finish,
    )


def devarray_cupy():
    import devarray.cupy as cp

    plain = devarray()
    return _cupy_spellings(cp, plain.ready, plain.finish)


def cupy():
    import cupy as cp
    import cupy.testing

    def ready(array):
        cp.cuda.Stream.null.synchronize()
        return array

    return _cupy_spellings(cp, ready, cupy.cuda.runtime.deviceSynchronize)


def torch():
    import torch

    if not torch.cuda.is_available():
        raise ImportError("this torch has no CUDA")

    def ready(tensor):
        torch.cuda.synchronize()
        return tensor

    def download(tensor):
        return tensor.cpu().numpy()

    return SimpleNamespace(
        upload=lambda host: torch.from_numpy(host).cuda(),
        empty=lambda count: torch.empty(count, device="cuda"),
        zeros=lambda count: torch.zeros(count, device="cuda"),
        full=lambda count: torch.full((count,), 1.5, dtype=torch.float64, device="cuda"),
        arange=lambda count: torch.arange(count, dtype=torch.float32, device="cuda"),
        download=download,
        write=lambda tensor, host: tensor.copy_(torch.from_numpy(host)),
        fill=torch.Tensor.fill_,
        copy=torch.Tensor.clone,
        all_equal=lambda a, b: bool((a == b).all()),
        from_dlpack=torch.from_dlpack,
        from_interface=lambda obj: torch.as_tensor(obj, device="cuda"),
        assert_equal=lambda tensor, host: np.testing.assert_array_equal(download(tensor), host),
        assert_close=lambda tensor, host: np.testing.assert_allclose(download(tensor), host),
        ready=ready,
        finish=torch.cuda.synchronize,
    )
