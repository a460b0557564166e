"""devarray's checks for the memory that a library allocates for itself."""

import operator

from cuda.core import Buffer, MemoryResource, Stream

from devarray import _settings
from devarray._cuda.devices import DeviceLike, gpu_for
from devarray._cuda.streams import StreamLike, default_stream
from devarray._layout import BYTE, dense
from devarray._memory.block import Holder
from devarray._memory.heaps import heaps
from devarray._memory.plan import Alignment
from devarray._patterns import UNTYPED_POISON


class CheckedMemoryResource(MemoryResource):  # type: ignore[misc]
    """A cuda.core memory resource whose buffers have poison, guards and every other check.

    They are aligned to 256 bytes and ready on any stream. `device` is by default the current one.
    """

    __module__ = "devarray"

    def __init__(self, device: DeviceLike = None) -> None:
        self._heap = heaps[gpu_for(device)]
        # A free needs no stream, so buffers get one that outlives them all.
        self._stream = Stream.from_handle(int(self._heap.gpu.stream))
        self._holders: dict[int, Holder] = {}

    def allocate(self, size: int, *, stream: StreamLike | None = None) -> Buffer:
        """A Buffer of `size` bytes, which hold NaN as any float of 16 bits or more."""
        heap, holder = self._heap, Holder()
        layout = dense((operator.index(size),), BYTE, "C")
        values = None if _settings.policy.checks == _settings.OFF else UNTYPED_POISON
        own = default_stream(heap.gpu)
        block = heap.allocate(holder, own, layout, values, None, False, Alignment.FULL).block
        heap.expose(block)
        holder.block = block
        if size:
            self._holders[block.address] = holder
        return Buffer.from_handle(block.address, size, mr=self, stream=self._stream)

    def deallocate(self, ptr: int, size: int, *, stream: StreamLike | None = None) -> None:
        """Drop the memory. Work that is queued on any stream may still use it."""
        if int(ptr or 0) and self._holders.pop(int(ptr), None) is None:
            raise ValueError(
                f"{int(ptr):#x} was freed twice, or is not from this resource; free each once"
            )

    @property
    def is_device_accessible(self) -> bool:
        """True."""
        return True

    @property
    def is_host_accessible(self) -> bool:
        """False."""
        return False

    @property
    def device_id(self) -> int:
        """The ordinal of the device."""
        return self._heap.gpu.ordinal
