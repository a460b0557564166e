"""Allocation, pointer queries, mapped pages, copies and fills."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cuda.bindings import driver as cu
from cuda.core import ManagedMemoryResource, VirtualMemoryResource, VirtualMemoryResourceOptions
from simulator_support import (
    PAGE,
    allocated,
    attribute,
    grant,
    host_bytes,
    location,
    map_page,
    mapped_pages,
    page_properties,
    pinned_pool,
    status,
)
from support import memcpy, memset, ok, peek

from devarray import simulator

pytestmark = pytest.mark.simulated
HOST, DEVICE = cu.CUmemorytype.CU_MEMORYTYPE_HOST, cu.CUmemorytype.CU_MEMORYTYPE_DEVICE


def test_a_pinned_pool_takes_copies_but_no_fills_until_it_grants_access(cuda_stream):
    pool, stream = pinned_pool(), cuda_stream.handle
    address = int(ok(cu.cuMemAllocFromPoolAsync(4, pool, stream)))
    ok(cu.cuMemcpyAsync(address, (data := np.full(4, 7, "u1")).ctypes.data, 4, stream))
    assert status(cu.cuMemsetD8Async(address, 1, 2, stream)) == "INVALID_VALUE"
    assert ok(cu.cuMemPoolGetAccess(pool, location(0))) == 0
    assert peek(address, 4, cuda_stream) == data.tobytes()

    ok(cu.cuMemPoolSetAccess(pool, grant(0), 1))
    assert ok(cu.cuMemPoolGetAccess(pool, location(0))) == 3
    memset(address, 1, 2, cuda_stream)
    simulator.access(address, 4, cuda_stream)
    assert peek(address, 4, cuda_stream) == b"\1\1\7\7"
    assert attribute(address, "MEMPOOL_HANDLE") == int(pool)
    ok(cu.cuMemFreeAsync(address, stream))
    ok(cu.cuMemPoolDestroy(pool))


def test_only_plain_memory_serves_ipc_and_rdma(cuda_device, cuda_stream):
    def capabilities(address):
        names = "IS_LEGACY_CUDA_IPC_CAPABLE", "IS_GPU_DIRECT_RDMA_CAPABLE", "MEMPOOL_HANDLE"
        return status(cu.cuIpcGetMemHandle(address)), *(attribute(address, n) for n in names)

    pooled = cuda_device.allocate(8, stream=cuda_stream)
    pool = int(ok(cu.cuDeviceGetMemPool(0)))
    with allocated(8) as plain, mapped_pages(1) as mapped:
        assert capabilities(plain) == ("SUCCESS", 1, 1, 0)
        assert capabilities(int(pooled.handle)) == ("INVALID_VALUE", 0, 0, pool)
        assert capabilities(mapped) == ("INVALID_VALUE", 0, 0, 0)


def test_a_recycled_address_has_a_new_buffer_id(cuda_device, cuda_stream):
    seen = []
    for _ in range(2):
        with cuda_device.allocate(8, stream=cuda_stream) as buffer:
            seen.append((int(buffer.handle), attribute(buffer.handle, "BUFFER_ID")))
    assert seen[0][0] == seen[1][0]
    assert seen[0][1] != seen[1][1]


@pytest.mark.needs_gpu(devices=2)
def test_peer_access_covers_neither_pools_nor_mapped_pages(cuda_stream, cuda_stream_factory):
    assert [ok(cu.cuDeviceCanAccessPeer(0, peer)) for peer in (0, 1)] == [0, 1]
    remote, owner = cuda_stream_factory(1), ok(cu.cuCtxGetCurrent())
    pooled = ok(cu.cuMemAllocAsync(8, cuda_stream.handle))
    with allocated(8) as plain, mapped_pages(1) as mapped:

        def fills():
            return [
                not cu.cuMemsetD8Async(a, 1, 8, remote.handle)[0] for a in (plain, pooled, mapped)
            ]

        ok(cu.cuCtxPushCurrent(ok(cu.cuStreamGetCtx(remote.handle))))
        cu.cuCtxDisablePeerAccess(owner)  # another test may have enabled it
        before = fills()
        ok(cu.cuCtxEnablePeerAccess(owner, 0))
        during, again = fills(), status(cu.cuCtxEnablePeerAccess(owner, 0))
        ok(cu.cuCtxDisablePeerAccess(owner))
        after, twice = fills(), status(cu.cuCtxDisablePeerAccess(owner))
        ok(cu.cuCtxPopCurrent())
        remote.sync()
    ok(cu.cuMemFreeAsync(pooled, cuda_stream.handle))
    assert (before, during, after) == ([False] * 3, [True, False, False], [False] * 3)
    assert (again, twice) == ("PEER_ACCESS_ALREADY_ENABLED", "PEER_ACCESS_NOT_ENABLED")


@pytest.mark.parametrize(
    ("name", "waits"),
    [
        ("free", True),
        ("free pinned", True),
        ("unregister", True),
        ("large upload", True),
        ("blocking upload", True),
        ("small upload", False),
        ("allocate", False),
        ("free pooled", False),
        ("unmap and map", False),
    ],
)
def test_which_calls_wait_for_earlier_work(name, waits, cuda_stream_factory):
    busy = cuda_stream_factory(nonblocking=name != "blocking upload")
    host, flag, stream = np.ones(32 << 20, "u1"), ok(cu.cuMemAllocHost(1)), busy.handle
    source = host.ctypes.data
    with allocated(host.size) as target, mapped_pages(1) as page:
        host_bytes(flag, 1)[0] = 0
        memset(flag, 1, 1, busy)
        match name:
            case "free":
                ok(cu.cuMemFree(ok(cu.cuMemAlloc(8))))
            case "free pinned":
                ok(cu.cuMemFreeHost(ok(cu.cuMemAllocHost(8))))
            case "unregister":
                ok(cu.cuMemHostRegister(source, 8, 0))
                ok(cu.cuMemHostUnregister(source))
            case "large upload" | "small upload":
                ok(cu.cuMemcpyHtoDAsync(target, source, host.size if waits else 8, stream))
            case "blocking upload":
                ok(cu.cuMemcpyHtoD(target, source, 8))
            case "allocate":
                ok(cu.cuMemFreeAsync(ok(cu.cuMemAlloc(8)), stream))
            case "free pooled":
                ok(cu.cuMemFree(ok(cu.cuMemAllocAsync(8, 0))))
            case "unmap and map":
                ok(cu.cuMemUnmap(page, PAGE))
                map_page(page)
        assert host_bytes(flag, 1)[0] == waits
    ok(cu.cuMemFreeHost(flag))


def test_a_free_outlasts_a_held_stream(cuda_device, cuda_stream):
    word, doomed = ok(cu.cuMemAllocHost(4)), ok(cu.cuMemAlloc(8))
    gate = host_bytes(word, 4)
    gate[:] = 0
    ok(cu.cuStreamWaitValue32(cuda_stream.handle, word, 1, 0))
    memset(doomed, 1, 8, cuda_stream)  # faults if the memory goes first
    with ThreadPoolExecutor(1, initializer=cuda_device.set_current) as pool:
        freeing = pool.submit(cu.cuMemFree, doomed)
        while not cu.cuMemGetAddressRange(doomed)[0]:
            time.sleep(0.001)
        early, gate[0] = freeing.done(), 1
        assert (early, status(freeing.result())) == (False, "SUCCESS")
    ok(cu.cuMemFreeHost(word))


@pytest.mark.parametrize("size", [8, 3 << 20])
@pytest.mark.parametrize("blocking", [False, True])
def test_an_upload_may_be_in_flight_but_frees_its_pageable_source(
    size, blocking, cuda_device, cuda_stream_factory
):
    source, writer, reader = np.ones(size, "u1"), cuda_stream_factory(), cuda_stream_factory()
    with allocated(size) as address:
        if blocking:
            ok(cu.cuMemcpyHtoD(address, source.ctypes.data, size))
        else:
            ok(cu.cuMemcpyHtoDAsync(address, source.ctypes.data, size, writer.handle))
        source[:] = 2
        assert peek(address + size - 1, 1, reader) == b"\0"
        cuda_device.sync()
        assert peek(address, size, reader) == b"\1" * size


def test_registered_memory_is_pinned_until_it_is_unregistered(cuda_stream):
    host = np.zeros(64, "u1")
    start = host.ctypes.data
    ok(cu.cuMemHostRegister(start + 8, 32, 0))
    assert status(cu.cuMemHostRegister(start, 9, 0)) == "HOST_MEMORY_ALREADY_REGISTERED"
    assert attribute(start + 8, "MEMORY_TYPE") == HOST
    with allocated(1) as address:
        ok(cu.cuMemcpyHtoDAsync(address, start + 8, 1, cuda_stream.handle))
        host[8] = 5
        assert peek(address, 1, cuda_stream) == b"\5"
    ok(cu.cuMemHostUnregister(start + 8))
    assert status(cu.cuMemHostUnregister(start + 8)) == "HOST_MEMORY_NOT_REGISTERED"
    assert status(cu.cuMemsetD8(start + 8, 0, 1)) == "INVALID_VALUE"


@pytest.mark.parametrize("pooled", [False, True])
def test_the_host_sees_managed_memory_change_only_after_a_wait(pooled, cuda_stream):
    if pooled and cu.CUDA_VERSION < 13000:
        pytest.skip("managed pools came with CUDA 13")
    if pooled:
        buffer = ManagedMemoryResource().allocate(4, stream=cuda_stream)
    address = int(buffer.handle if pooled else ok(cu.cuMemAllocManaged(4, 1)))
    cuda_stream.sync()
    host = host_bytes(address, 4)
    host[:] = 1
    memset(address, 2, 4, cuda_stream)
    assert (attribute(address, "IS_MANAGED"), host[0]) == (1, 1)
    cuda_stream.sync()
    assert host[0] == 2
    where = (location(0), 0) if cu.CUDA_VERSION >= 13000 else (0,)
    with allocated(4) as plain:
        results = [
            cu.cuMemPrefetchAsync(a, 4, *where, cuda_stream.handle) for a in (address, plain)
        ]
    assert [status(result) for result in results] == ["SUCCESS", "INVALID_VALUE"]
    if not pooled:
        ok(cu.cuMemFree(address))


def test_pages_count_against_the_device_until_unmapped_and_released(cuda_stream):
    assert (
        ok(
            cu.cuMemGetAllocationGranularity(
                page_properties(), cu.CUmemAllocationGranularity_flags(0)
            )
        )
        == PAGE
    )
    before = cu.cuMemGetInfo()[1]
    start = int(ok(cu.cuMemAddressReserve(256 * PAGE, 0, 0, 0)))
    handle = ok(cu.cuMemCreate(PAGE, page_properties(), 0))
    for page in range(256):
        ok(cu.cuMemMap(start + page * PAGE, PAGE, 0, handle, 0))
    ok(cu.cuMemRelease(handle))
    assert status(cu.cuMemsetD8(start, 1, 1)) == "INVALID_VALUE"  # no access yet
    ok(cu.cuMemSetAccess(start, 256 * PAGE, grant(0), 1))
    memset(start + 5, 9, 1, cuda_stream)
    assert peek(start + 255 * PAGE + 5, 1, cuda_stream) == b"\11"
    ok(cu.cuMemUnmap(start, 255 * PAGE))
    assert cu.cuMemGetInfo()[1] == before - PAGE
    ok(cu.cuMemUnmap(start + 255 * PAGE, PAGE))
    assert cu.cuMemGetInfo()[1] == before
    ok(cu.cuMemAddressFree(start, 256 * PAGE))
    assert status(cu.cuMemCreate(1 << 40, page_properties(), 0)) == "OUT_OF_MEMORY"


def test_cuda_cores_virtual_memory_resource(cuda_device, cuda_stream):
    options = VirtualMemoryResourceOptions(handle_type=None, gpu_direct_rdma=True)
    free = cu.cuMemGetInfo()[1]
    with VirtualMemoryResource(cuda_device, config=options).allocate(8) as buffer:
        buffer.fill(6, stream=cuda_stream)
        assert peek(buffer.handle, 2, cuda_stream) == b"\6\6"
        assert ok(cu.cuMemGetAccess(location(0), buffer.handle)) == 3
        assert attribute(buffer.handle, "IS_GPU_DIRECT_RDMA_CAPABLE")
        ok(cu.cuMemRelease(ok(cu.cuMemRetainAllocationHandle(int(buffer.handle)))))
        assert cu.cuMemGetInfo()[1] == free - PAGE


def test_reservations_cost_only_address_space_and_are_recycled():
    size = 32 << 30
    starts = [int(ok(cu.cuMemAddressReserve(size, 0, 0, 0))) for _ in range(2000)]
    assert min(np.diff(sorted(starts))) >= size
    assert status(cu.cuMemAddressReserve(1 << 47, 0, 0, 0)) == "OUT_OF_MEMORY"
    ok(cu.cuMemAddressFree(starts[7], size))
    assert int(ok(cu.cuMemAddressReserve(size, 0, 0, 0))) == starts[7]
    for start in starts:
        ok(cu.cuMemAddressFree(start, size))


def test_a_pointers_range_is_its_reservation_and_its_address_range_is_its_mapping():
    with mapped_pages(2) as address:
        inside = address + PAGE + 5
        assert attribute(inside, "RANGE_START_ADDR") == address - (8 << 30)
        assert attribute(inside, "RANGE_SIZE") == (16 << 30) + 2 * PAGE
        assert [int(n) for n in cu.cuMemGetAddressRange(inside)] == [0, address + PAGE, PAGE]
        assert (attribute(inside, "MEMORY_TYPE"), attribute(inside, "CONTEXT")) == (DEVICE, 0)


def test_misuse_of_mapped_pages_is_refused_and_the_context_lives(cuda_stream):
    handle, host = ok(cu.cuMemCreate(PAGE, page_properties(), 0)), np.zeros(2, "u1")
    with mapped_pages(1) as address:
        results = [
            cu.cuMemsetD8Async(address + PAGE - 1, 0, 2, 0),
            cu.cuMemsetD8Async(address - 1, 0, 2, 0),
            cu.cuMemcpyAsync(host.ctypes.data, address + PAGE - 1, 2, 0),
            cu.cuMemcpyAsync(address + PAGE, host.ctypes.data, 2, 0),
            cu.cuMemMap(address, PAGE, 0, handle, 0),
            cu.cuMemMap(address + PAGE + 512, PAGE, 0, handle, 0),
            cu.cuMemMap(address + PAGE, 2 * PAGE, 0, handle, 0),
            cu.cuMemUnmap(address, PAGE // 2),
            cu.cuMemSetAccess(address, 2 * PAGE, grant(0), 1),
            cu.cuMemAddressFree(address - (8 << 30), (16 << 30) + PAGE),
            cu.cuMemCreate(PAGE + 1, page_properties(), 0),
            cu.cuMemFree(address),
        ]
        assert [status(result) for result in results] == ["INVALID_VALUE"] * len(results)
        memset(address + PAGE - 1, 3, 1, cuda_stream)
        assert peek(address + PAGE - 1, 1, cuda_stream) == b"\3"
    ok(cu.cuMemRelease(handle))


def download_3d(host, address, pitch, height, stream, **fields):
    copy = cu.CUDA_MEMCPY3D()
    copy.srcMemoryType, copy.srcDevice, copy.srcPitch, copy.srcHeight = (
        DEVICE,
        address,
        pitch,
        height,
    )
    copy.dstMemoryType, copy.dstHost = HOST, host.ctypes.data
    copy.Depth, copy.Height, copy.WidthInBytes = host.shape
    copy.dstHeight, copy.dstPitch = host.shape[1:]
    for name, value in fields.items():
        setattr(copy, name, value)
    return cu.cuMemcpy3DAsync(copy, stream.handle)


@pytest.mark.parametrize("seed", range(12))
def test_copies_and_fills_cross_from_one_mapping_into_the_next(seed, cuda_stream):
    rng = np.random.default_rng(seed)
    unit = (1, 2, 4)[seed % 3]
    depth, height, pitch = 3, int(rng.integers(3, 7)), 4 * int(rng.integers(3, 9))
    expected = rng.integers(0, 256, (depth, height, pitch), "u1")
    with mapped_pages(2) as pages, allocated(expected.size) as plain:
        address = pages + PAGE - 4 * int(rng.integers(1, expected.size // 4))
        ok(cu.cuMemcpyHtoDAsync(address, expected.ctypes.data, expected.size, cuda_stream.handle))
        fill = getattr(cu, f"cuMemsetD2D{8 * unit}Async")
        ok(fill(address + 4, pitch, 0x5A, 2, depth * height, cuda_stream.handle))
        expected.view(f"u{unit}")[..., 4 // unit :][..., :2] = 0x5A
        memcpy(plain, address, expected.size, cuda_stream)
        assert peek(plain, expected.size, cuda_stream) == expected.tobytes()

        box = np.zeros((depth - 1, height - 1, pitch - 3), "u1")
        ok(download_3d(box, address, pitch, height, cuda_stream, srcXInBytes=2, srcY=1, srcZ=1))
        np.testing.assert_array_equal(box, expected[1:, 1:, 2:-1])


def test_pitches_and_heights_must_hold_the_copy(cuda_stream):
    box = np.zeros((2, 3, 4), "u1")
    with allocated(1000) as address:
        results = [
            download_3d(box, address, 3, 3, cuda_stream),
            download_3d(box, address, 4, 3, cuda_stream, srcXInBytes=1),
            download_3d(box, address, 4, 2, cuda_stream),
            download_3d(box, address, 4, 3, cuda_stream, srcY=1),
            download_3d(box, address, 4, 0, cuda_stream),
            download_3d(box[:1, :1], address, 2**31, 1, cuda_stream),
            download_3d(box, address, 4, 250, cuda_stream),
            cu.cuMemsetD2D16Async(address, 5, 0, 2, 2, 0),
            cu.cuMemsetD2D32Async(address, 4, 0, 2, 2, 0),
        ]
        assert [status(result) for result in results] == ["INVALID_VALUE"] * len(results)
        assert status(download_3d(box[:1], address, 4, 0, cuda_stream)) == "SUCCESS"


def test_a_trace_counts_rows_and_failures_but_not_unready_work(cuda_stream):
    copy = cu.CUDA_MEMCPY2D()
    copy.srcMemoryType = copy.dstMemoryType = DEVICE
    copy.srcPitch, copy.dstPitch, copy.WidthInBytes, copy.Height = 4, 2, 2, 5
    with allocated(64) as address, simulator.trace() as trace:
        copy.srcDevice, copy.dstDevice = address, address + 32
        ok(cu.cuMemcpy2DAsync(copy, cuda_stream.handle))
        assert status(cu.cuStreamQuery(cuda_stream.handle)) == "NOT_READY"
        cu.cuMemsetD8(address, 0, 65)
    assert (trace.rows, trace.copied, trace.failed) == (5, 10, ["cuMemsetD8"])
