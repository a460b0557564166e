"""The same values in awkward layouts, or behind a single protocol."""

from typing import Any

import numpy as np

from devarray._array import DeviceArray
from devarray._patterns import poison, tile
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
    # Laid out on the host, as a write on the device would release a held stream.
    count, used = (2 * host.size, np.s_[::2]) if layout == "gaps" else (host.size + 1, np.s_[1:])
    padded = np.frombuffer(
        bytearray(tile(poison(host.dtype), 0, count * host.itemsize)), host.dtype
    )
    padded[used] = host.ravel()
    return DeviceArray.from_numpy(padded, **options)[used].reshape(host.shape)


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
    return _WRAPPERS[protocol](DeviceArray.from_numpy(array, **options))
