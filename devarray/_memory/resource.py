"""devarray's checks for the memory that a library allocates for itself."""

import operator

from cuda.core import Buffer, MemoryResource

from devarray import _settings
from devarray._cuda.devices import DeviceLike, gpu_for
from devarray._cuda.streams import StreamLike, StreamRef
from devarray._layout import BYTE, dense
from devarray._memory.block import Block, callers_origin
from devarray._memory.guards import Alignment, Plan
from devarray._memory.heaps import heaps
from devarray._patterns import UNTYPED_POISON

# The block and the lease of each buffer, by address. A resource refers neither to these nor to a
# heap: the leak check excuses all that a long-lived fixture can reach, such as a Buffer's resource.
_buffers: dict[int, tuple[Block, object]] = {}


def block_of(buffer: Buffer) -> Block | None:
    return _buffers.get(int(buffer.handle or 0), (None,))[0]


class CheckedMemoryResource(MemoryResource):  # type: ignore[misc]
    """A cuda.core memory resource whose buffers have poison, guards and every other check.

    They are aligned to 512 bytes and ready on any stream. `device` is by default the current one.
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
        own, heap = self._stream, heaps[self._stream.gpu]
        plan = Plan(dense((size,), BYTE, "C"), _settings.checks, Alignment.FULL)
        values = None if plan.checks == _settings.OFF else UNTYPED_POISON
        block, lease = heap.allocate(plan, values, own, callers_origin(1))
        heap.export(block, own)
        if size:
            _buffers[block.address] = block, lease
        return Buffer.from_handle(block.address, size, mr=self, stream=own.stream)

    def deallocate(self, ptr: int, size: int, *, stream: StreamLike | None = None) -> None:
        """Drop the memory. Work that is queued on any stream may still use it."""
        if (address := int(ptr or 0)) and _buffers.pop(address, None) is None:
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
