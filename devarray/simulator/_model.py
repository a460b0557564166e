"""What a simulated device says of itself: the figures of an H100."""

import os
import re
import uuid

from devarray.simulator._status import Status, require

MAX_PITCH = 2**31 - 1
MULTIPROCESSORS = 132
TEXTURE_ALIGNMENT = 512
HIGHEST_PRIORITY = -5

# An attribute with two names has both, since the bindings differ in which they give.
_LIMITS = {
    "ASYNC_ENGINE_COUNT": 3,
    "CLOCK_RATE": 1_980_000,
    "COMPUTE_CAPABILITY_MAJOR": 9,
    "GLOBAL_MEMORY_BUS_WIDTH": 5120,
    "L2_CACHE_SIZE": 50 << 20,
    "MAX_ACCESS_POLICY_WINDOW_SIZE": (128 << 20) - 4096,
    "MAX_BLOCKS_PER_MULTIPROCESSOR": 32,
    "MAX_BLOCK_DIM_X": 1024,
    "MAX_BLOCK_DIM_Y": 1024,
    "MAX_BLOCK_DIM_Z": 64,
    "MAX_GRID_DIM_X": 2**31 - 1,
    "MAX_GRID_DIM_Y": 65535,
    "MAX_GRID_DIM_Z": 65535,
    "MAX_PERSISTING_L2_CACHE_SIZE": 32_768_000,
    "MAX_PITCH": MAX_PITCH,
    "MAX_REGISTERS_PER_BLOCK": 65536,
    "MAX_REGISTERS_PER_MULTIPROCESSOR": 65536,
    "MAX_SHARED_MEMORY_PER_BLOCK": 48 << 10,
    "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": 227 << 10,
    "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR": 228 << 10,
    "MAX_THREADS_PER_BLOCK": 1024,
    "MAX_THREADS_PER_MULTIPROCESSOR": 2048,
    "MEMORY_CLOCK_RATE": 2_619_000,
    "MEM_SYNC_DOMAIN_COUNT": 4,
    "MULTIPROCESSOR_COUNT": MULTIPROCESSORS,
    "NUMA_ID": -1,
    "REGISTERS_PER_BLOCK": 65536,
    "RESERVED_SHARED_MEMORY_PER_BLOCK": 1024,
    "SHARED_MEMORY_PER_BLOCK": 48 << 10,
    "SINGLE_TO_DOUBLE_PRECISION_PERF_RATIO": 2,
    "SURFACE_ALIGNMENT": 512,
    "TEXTURE_ALIGNMENT": TEXTURE_ALIGNMENT,
    "TEXTURE_PITCH_ALIGNMENT": 32,
    "TOTAL_CONSTANT_MEMORY": 64 << 10,
    "WARP_SIZE": 32,
}
_FEATURES = {
    "CAN_MAP_HOST_MEMORY",
    "CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM",
    "CAN_USE_STREAM_WAIT_VALUE_NOR",
    "CLUSTER_LAUNCH",
    "COMPUTE_PREEMPTION_SUPPORTED",
    "CONCURRENT_KERNELS",
    "CONCURRENT_MANAGED_ACCESS",
    "COOPERATIVE_LAUNCH",
    "ECC_ENABLED",
    "GLOBAL_L1_CACHE_SUPPORTED",
    "GPU_DIRECT_RDMA_SUPPORTED",
    "GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED",
    "GPU_OVERLAP",
    "HOST_MEMORY_POOLS_SUPPORTED",
    "HOST_NUMA_MEMORY_POOLS_SUPPORTED",
    "HOST_REGISTER_SUPPORTED",
    "LOCAL_L1_CACHE_SUPPORTED",
    "MANAGED_MEMORY",
    "MEMORY_POOLS_SUPPORTED",
    "STREAM_PRIORITIES_SUPPORTED",
    "UNIFIED_ADDRESSING",
    "VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED",
    "VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED",
}
_IMAGE_LIMIT = 16384  # one figure for every extent of a texture or a surface


def attribute(name: str, index: int) -> int:
    """CU_DEVICE_ATTRIBUTE_`name` of the machine's device `index`; 0 for a feature it lacks."""
    if name == "PCI_BUS_ID":
        return index + 1
    if name.startswith(("MAXIMUM_TEXTURE", "MAXIMUM_SURFACE")):
        return _IMAGE_LIMIT
    return _LIMITS.get(name, int(name in _FEATURES))


def uuid_of(index: int) -> uuid.UUID:
    return uuid.uuid5(uuid.NAMESPACE_OID, f"devarray.simulator.{index}")


def visible_devices(installed: int) -> list[int]:
    """The devices that CUDA_VISIBLE_DEVICES names, up to its first entry that names none."""
    if (setting := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return list(range(installed))
    visible: list[int] = []
    for entry in map(str.strip, setting.split(",")):
        if entry.startswith("GPU-"):
            matches = [i for i in range(installed) if f"GPU-{uuid_of(i)}".startswith(entry)]
        else:
            number = re.match("[0-9]+", entry)
            matches = [int(number[0])] if number and int(number[0]) < installed else []
        if len(matches) != 1:
            break
        require(matches[0] not in visible, Status.INVALID_DEVICE)
        visible += matches
    require(visible, Status.NO_DEVICE)
    return visible
