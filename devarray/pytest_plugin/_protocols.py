"""The same values behind a single protocol."""

from typing import Any

import numpy as np

from devarray import DeviceArray, _runner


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
