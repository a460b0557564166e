"""Where memory comes from. Every method needs the device current."""

from collections import defaultdict
from typing import Any, Protocol

from cuda.bindings import driver as cu
from cuda.core import Buffer, MemoryResource, PinnedMemoryResource

from devarray._cuda.devices import Gpu
from devarray._cuda.driver import ok
from devarray._cuda.pointers import CUDA, MANAGED, residence_of

ALIGNMENT = 256
# As `memory_resource=`, this asks for cuMemAlloc memory, on which IPC, RDMA and peer access work.
PLAIN_MEMORY = MemoryResource()


class Source(Protocol):
    """Memory that is ready for use on the private stream."""

    resource: MemoryResource | None  # the `memory_resource=` that asks for it
    kind: int
    quiet: bool  # `give` waits for nothing

    def take(self, size: int) -> int: ...
    def give(self, address: int, size: int) -> None: ...


class Pool:
    """The device's default stream-ordered pool, which no caller can close."""

    resource, kind, quiet = None, CUDA, True

    def __init__(self, gpu: Gpu) -> None:
        self._stream = gpu.stream
        self._pool = ok(cu.cuDeviceGetDefaultMemPool(gpu.ordinal))
        self._given = 0  # bytes, since the last trim
        # As cuda.core does. Otherwise each wait gives the pool's free memory to the system.
        threshold = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        if not int(ok(cu.cuMemPoolGetAttribute(self._pool, threshold))):
            ok(cu.cuMemPoolSetAttribute(self._pool, threshold, cu.cuuint64_t(2**64 - 1)))

    def take(self, size: int) -> int:
        return int(ok(cu.cuMemAllocFromPoolAsync(size, self._pool, self._stream)))

    def give(self, address: int, size: int) -> None:
        self._given += size
        ok(cu.cuMemFreeAsync(address, self._stream))

    def trim(self, keep: int) -> None:
        """Give the system all free memory, once more than `keep` bytes have been freed."""
        if self._given >= keep:
            self._given = 0
            ok(cu.cuStreamSynchronize(self._stream))
            ok(cu.cuMemPoolTrimTo(self._pool, 0))


class Plain:
    """cuMemAlloc memory of the exact size."""

    resource, kind, quiet = PLAIN_MEMORY, CUDA, False

    def take(self, size: int) -> int:
        return int(ok(cu.cuMemAlloc(size)))

    def give(self, address: int, size: int) -> None:
        ok(cu.cuMemFree(address))


class Recycler:
    """Keeps what is given back for the next request of about that size.

    That needs no driver call, where cuMemAlloc is slow and cuMemFree waits for the device.
    """

    kind, quiet = CUDA, True

    def __init__(self, source: Source) -> None:
        self.resource, self._source = source.resource, source
        self._spare: defaultdict[int, list[int]] = defaultdict(list)
        self.spare_bytes = 0
        # What a taker knew of the bytes at an address. It holds until the driver has them back.
        self.notes: dict[int, Any] = {}

    def _size_class(self, size: int) -> int:
        """Up to an eighth more where the source is slow, so that more requests match."""
        bits = 9 if self._source.quiet else min(max(9, size.bit_length() - 4), 21)
        return size + -size % (1 << bits)

    def take(self, size: int) -> int:
        size = self._size_class(size)
        return self._take_spare(size) or self._source.take(size)

    def _take_spare(self, size: int) -> int:
        try:
            address = self._spare[size].pop()
        except IndexError:
            return 0
        self.spare_bytes -= size
        return address

    def give(self, address: int, size: int) -> None:
        size = self._size_class(size)
        self._spare[size].append(address)
        self.spare_bytes += size

    def trim(self, keep: int) -> None:
        """Pass the largest spares on, down to `keep` bytes."""
        for size in sorted(self._spare.copy(), reverse=True) if self.spare_bytes > keep else ():
            while self.spare_bytes > keep and (address := self._take_spare(size)):
                self.notes.pop(address, None)
                self._source.give(address, size)
            if not self._spare[size]:
                del self._spare[size]


class Resource:
    """One allocation from a caller's memory resource."""

    quiet = False

    def __init__(self, gpu: Gpu, resource: MemoryResource, stream: object, slack: int) -> None:
        self.resource, self.kind = resource, CUDA
        self.buffer: Buffer | None = None
        self._gpu, self._stream, self._slack = gpu, stream, slack

    def take(self, size: int) -> int:
        if isinstance(self.resource, PinnedMemoryResource):
            # cuda.core 1.2 gives no device access to the pool, and a kernel would fault.
            ok(cu.cuMemPoolSetAccess(self.resource.handle, [read_write(self._gpu.ordinal)], 1))
        self.buffer = self.resource.allocate(size + self._slack, stream=self._stream)
        address = int(self.buffer.handle)
        kind, ordinal, _, _ = residence_of(address)
        # Some drivers report a managed pool's memory as pinned.
        self.kind = MANAGED if getattr(self.resource, "is_managed", False) else kind
        if self.kind == CUDA and ordinal != self._gpu.ordinal:
            self.give(address, size)
            raise ValueError(
                f"memory_resource allocates on device {ordinal} but the array is on device "
                f"{self._gpu.ordinal}; pass device={ordinal}"
            )
        return address + (-address % ALIGNMENT if self._slack else 0)

    def give(self, address: int, size: int) -> None:
        buffer, self.buffer = self.buffer, None
        if buffer is not None:
            buffer.close()


def read_write(ordinal: int) -> cu.CUmemAccessDesc:
    access = cu.CUmemAccessDesc()
    access.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    access.location.id = ordinal
    access.flags = cu.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    return access
