"""A kernel's read. A fault lasts as long as its process, so each has a child of its own."""

import pytest
from cuda.bindings import driver as cu
from simulator_support import PAGE, allocated, mapped_pages, status
from support import run_python

from devarray import simulator

pytestmark = pytest.mark.simulated

SETUP = """
from simulator_support import *
Device().set_current()
stream = Device().create_stream()
page = int(ok(cu.cuMemAddressReserve(4 * PAGE, 0, 0, 0))) + PAGE
map_page(page)
"""
# cuda.core warns of handles that it cannot release from a ruined context.
EXIT = "\nimport os, sys; sys.stdout.flush(); os._exit(0)"
FAULTS = {
    "past a mapping": "simulator.access(page + PAGE - 3, 4, stream)",
    "before a mapping": "simulator.access(page - 1, 1, stream)",
    "null": "simulator.access(0, 1, stream)",
    "pageable": "host = np.zeros(4); simulator.access(host.ctypes.data, 4, stream)",
    "freed": "old = ok(cu.cuMemAlloc(8)); cu.cuMemFree(old); simulator.access(int(old), 1, stream)",
    "pinned pool": "simulator.access("
    "int(ok(cu.cuMemAllocFromPoolAsync(8, pinned_pool(), stream.handle))), 1, stream)",
    "peer": "Device(1).set_current(); stream = Device(1).create_stream(); "
    "simulator.access(page, 1, stream)",
    "unmapped under a read": "simulator.access(page, 1, stream); ok(cu.cuMemUnmap(page, PAGE))",
    "unmapped under a fill": "memset(page, 0, 1, stream); ok(cu.cuMemUnmap(page, PAGE))",
    "replayed": "builder = stream.create_graph_builder().begin_building(); "
    "simulator.access(page - 1, 1, stream); graph = builder.end_building().complete(); "
    "stream.sync(); graph.launch(stream)",
    "captured allocation, never launched": "builder = stream.create_graph_builder(); "
    "builder.begin_building(); new = int(ok(cu.cuMemAllocAsync(8, stream.handle))); "
    "builder.end_building(); simulator.access(new, 1, stream)",
}


@pytest.mark.parametrize("fault", FAULTS)
def test_an_illegal_access_shows_at_the_next_wait(fault):
    wait = "\nprint(status(cu.cuMemGetInfo()), status(cu.cuStreamSynchronize(stream.handle)))"
    assert run_python(SETUP + FAULTS[fault] + wait + EXIT) == "SUCCESS ILLEGAL_ADDRESS\n"


def test_only_a_new_process_recovers_from_a_fault():
    script = """
import ctypes
other = ok(cu.cuDevicePrimaryCtxRetain(1))
seen = []
host_function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(seen.append)
callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(
    lambda stream, error, data: seen.append(error))
pointer = lambda function: ctypes.cast(function, ctypes.c_void_p).value
simulator.access(0, 1, stream)
ok(cu.cuLaunchHostFunc(stream.handle, cu.CUhostFn(pointer(host_function)), 0))
ok(cu.cuStreamAddCallback(stream.handle, cu.CUstreamCallback(pointer(callback)), 0, 0))
results = [cu.cuCtxSynchronize(), cu.cuMemAlloc(8), cu.cuStreamCreate(0), cu.cuMemsetD8(page, 0, 1)]
assert seen == [700], seen
with pytest.raises(RuntimeError, match="launch failed with CUDA_ERROR_ILLEGAL_ADDRESS"):
    simulator.access(page, 1, stream)
ok(cu.cuCtxSetCurrent(other))
results += [cu.cuCtxSynchronize(), cu.cuEventCreate(0)]
ok(cu.cuDevicePrimaryCtxReset(0))
results += [cu.cuDevicePrimaryCtxRetain(0)]
with pytest.raises(AssertionError, match="ILLEGAL_ADDRESS"):
    new_context()
print(*{status(result) for result in results})
"""
    assert run_python(SETUP + script + EXIT) == "ILLEGAL_ADDRESS\n"


def test_legal_reads_and_slight_overruns_of_ordinary_memory_do_not_fault(cuda_device, cuda_stream):
    class Foreign:
        def __cuda_stream__(self):
            return 0, int(cuda_stream.handle)

    with cuda_device.allocate(8, stream=cuda_stream) as dropped:
        stale = int(dropped.handle)
    with allocated(20) as plain, mapped_pages(2) as pages:
        for address, size in [(plain, 24), (plain + 100, 4), (pages, 2 * PAGE), (stale, 8), (0, 0)]:
            simulator.access(address, size, Foreign())
        assert status(cu.cuStreamQuery(cuda_stream.handle)) == "NOT_READY"
        assert status(cu.cuStreamSynchronize(cuda_stream.handle)) == "SUCCESS"


def test_access_refuses_bad_arguments(cuda_stream):
    with pytest.raises(ValueError, match="size is -1; neither may be negative"):
        simulator.access(0, -1, cuda_stream)
    with pytest.raises(TypeError, match="None is no stream"):
        simulator.access(0, 1, None)
