"""What --devarray-allocator puts behind `Device.memory_resource`."""

from typing import Any

from cuda.core import Buffer, MemoryResource, Stream
from cuda.core.graph import GraphBuilder

from devarray import CheckedMemoryResource, _runner


class CheckedPool(CheckedMemoryResource):
    """Gives checked memory, and in all else answers and refuses as the device's own pool does."""

    def __init__(self, pool: MemoryResource) -> None:
        super().__init__(pool.device_id)
        self._pool = pool

    def allocate(self, size: int, *, stream: Any) -> Buffer:  # type: ignore[override]
        given = stream.stream if isinstance(stream, GraphBuilder) else stream
        if not isinstance(given, Stream) or given.is_closed or _runner.is_capturing(given):
            return self._pool.allocate(size, stream=stream)  # which raises cuda.core's own error
        return super().allocate(size, stream=stream)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_pool"), name)

    def __setattr__(self, name: str, value: object) -> None:
        if name.startswith("_"):
            super().__setattr__(name, value)
        else:
            setattr(self._pool, name, value)
