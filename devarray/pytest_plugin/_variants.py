"""The same values in awkward layouts, or behind a single protocol."""

from typing import Any

import numpy as np

from devarray import DeviceArray, _runner
from devarray._patterns import poison
from devarray._values import host_array


def with_layout(layout: str, array: np.ndarray, **options: Any) -> DeviceArray:
    host = host_array(array, "cuda_any_layout")
    if layout == "f-order":
        return DeviceArray.from_numpy(np.asarray(host, order="F"), **options)
    if layout == "c-order" or host.dtype.hasobject or not host.nbytes:
        return DeviceArray.from_numpy(np.asarray(host, order="C"), **options)
    if layout == "reversed":
        backwards: Any = (*[slice(None, None, -1)] * host.ndim, ...)
        return DeviceArray.from_numpy(np.asarray(host[backwards], order="C"), **options)[backwards]
    if layout == "element-aligned":
        options["memory_resource"] = _Skewed(options.get("memory_resource"), host.itemsize)
        return DeviceArray.from_numpy(np.asarray(host, order="C"), **options)
    spaced = np.frombuffer(bytearray(poison(host.dtype) * (2 * host.size - 1)), host.dtype)
    spaced[::2] = host.ravel()
    return DeviceArray.from_numpy(spaced, **options)[::2].reshape(host.shape)


class _Skewed:
    """A memory resource whose arrays start one element late, with guards at their edges."""

    def __init__(self, resource: Any, skew: int) -> None:
        self.resource, self.devarray_skew = resource, skew
        self.is_device_accessible = resource is None or resource.is_device_accessible
        self.is_managed = getattr(resource, "is_managed", False)

    def allocate(self, size: int, *, stream: Any) -> Any:
        return (self.resource or stream.device.memory_resource).allocate(size, stream=stream)


class _Wrapper:
    def __init__(self, array: DeviceArray) -> None:
        self._array = array

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._array!r})"


class OnlyArrayInterface(_Wrapper):
    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return self._array.__cuda_array_interface__


class OnlyLegacyDLPack(_Wrapper):
    def __dlpack_device__(self) -> tuple[int, int]:
        return self._array.__dlpack_device__()

    def __dlpack__(self, stream: int | None = None) -> Any:
        return self._array.__dlpack__(stream=stream)


class OnlyVersionedDLPack(OnlyLegacyDLPack):
    def __dlpack__(self, *, max_version: Any = None, **options: Any) -> Any:  # type: ignore[override]
        if max_version is None or max_version[0] < 1:
            raise BufferError("this array has only versioned DLPack; pass max_version=(1, 0)")
        return self._array.__dlpack__(max_version=max_version, **options)


_WRAPPERS = {
    "array-interface": OnlyArrayInterface,
    "dlpack-versioned": OnlyVersionedDLPack,
    "dlpack-legacy": OnlyLegacyDLPack,
}


def with_protocol(protocol: str, array: np.ndarray, **options: Any) -> object:
    uploaded = DeviceArray.from_numpy(array, **options)
    if protocol == "dlpack-legacy":  # it has no read-only flag, but the contents are still checked
        _runner.allow_writes(uploaded)
    return _WRAPPERS[protocol](uploaded)
