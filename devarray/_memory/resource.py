"""devarray's checks for the memory that a library allocates for itself."""

import operator

from cuda.core import Buffer, MemoryResource

from devarray import _settings
from devarray._cuda.devices import DeviceLike, gpu_for
from devarray._cuda.streams import StreamLike, StreamRef
from devarray._layout import BYTE, dense
from devarray._memory.block import Holder
from devarray._memory.heaps import heaps
from devarray._memory.plan import Alignment, plan_for
from devarray._patterns import UNTYPED_POISON

# By address. A resource refers neither to these nor to a heap, because the leak check excuses
# whatever a long-lived fixture can reach, and every Buffer reaches its resource.
_holders: dict[int, Holder] = {}


def holder_at(address: int) -> Holder | None:
    return _holders.get(address)


class CheckedMemoryResource(MemoryResource):  # type: ignore[misc]
    """A cuda.core memory resource whose buffers have poison, guards and every other check.

    They are aligned to 256 bytes and ready on any stream. `device` is by default the current one.
    """

    __module__ = "devarray"

    def __init__(self, device: DeviceLike = None) -> None:
        gpu = gpu_for(device)
        # Buffers get the private stream, which outlives them all and which no test can hold.
        self._stream = StreamRef(gpu, int(gpu.stream))

    def allocate(self, size: int, *, stream: StreamLike | None = None) -> Buffer:
        """A Buffer of `size` bytes, which hold NaN as any float of 16 bits or more."""
        if (size := operator.index(size)) < 0:
            raise ValueError(f"size is {size}; pass 0 or more")
        own, holder = self._stream, Holder()
        plan = plan_for(dense((size,), BYTE, "C"), _settings.policy.checks, Alignment.FULL)
        values = None if plan.checks == _settings.OFF else UNTYPED_POISON
        heap = heaps[own.gpu]
        block = heap.allocate(holder, own, plan, values, None)
        heap.expose(block)
        if size:
            holder.block = block
            _holders[block.address] = holder
        return Buffer.from_handle(block.address, size, mr=self, stream=own.stream)

    def deallocate(self, ptr: int, size: int, *, stream: StreamLike | None = None) -> None:
        """Drop the memory. Work that is queued on any stream may still use it."""
        if (address := int(ptr or 0)) and _holders.pop(address, None) is None:
            raise ValueError(
                f"{address:#x} was freed twice, or is not from a CheckedMemoryResource; "
                "free each buffer once"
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
        return self._stream.gpu.ordinal
