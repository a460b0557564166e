"""The same values in the memory layouts that kernels get wrong."""

import math

import numpy as np
from cuda.core import MemoryResource

from devarray._array import DeviceArray, allocate
from devarray._cuda.devices import DeviceLike
from devarray._cuda.streams import StreamLike, stream_for
from devarray._layout import Layout, dense, dense_strides
from devarray._memory import far_apart
from devarray._memory.guards import Alignment, Plan
from devarray._runner import LAYOUTS, checks
from devarray._values import host_array

_ROW_ALIGNMENT = 16  # so that only the pitch is unusual
_ALIGNMENTS = {"element-aligned": Alignment.ELEMENT, "far-apart": Alignment.FAR_APART}


def with_layout(
    array: np.ndarray | np.generic,
    layout: str,
    *,
    readonly: bool = False,
    device: DeviceLike = None,
    stream: StreamLike | None = None,
    memory_resource: MemoryResource | None = None,
) -> DeviceArray:
    """Like `DeviceArray.from_numpy`, but in one of `LAYOUTS`. The gaps are checked like guards.

    Raises LayoutError, a ValueError, if that layout cannot serve the array.
    """
    host, name = host_array(array, "with_layout"), str(layout).lower()
    if name not in LAYOUTS:
        raise ValueError(f"layout is {layout!r}; pass one of {', '.join(LAYOUTS)}")
    plan = plan_of(host, name)
    host = np.asarray(host, order="F" if name == "f-order" else "C")
    return allocate(
        DeviceArray, plan, host, stream_for(stream, device), memory_resource, bool(readonly)
    )


def plan_of(like: np.ndarray, name: str) -> Plan:
    """For a new array of this shape and dtype, in one of `LAYOUTS`."""
    packed = dense(like.shape, like.dtype, "F" if name == "f-order" else "C")
    if not packed.nbytes:
        return Plan(packed, checks())
    return Plan(_arranged(packed, name), checks(), _ALIGNMENTS.get(name, Alignment.USUAL))


def _arranged(packed: Layout, name: str) -> Layout:
    shape, dtype, strides = packed.shape, packed.dtype, packed.strides
    if name == "far-apart":
        return far_apart.layout_for(shape, dtype)
    if name in ("gaps", "reversed"):
        strides = tuple(stride * (2 if name == "gaps" else -1) for stride in strides)
    elif name == "padded-rows" and len(shape) > 1:
        unit = math.lcm(_ROW_ALIGNMENT, dtype.itemsize)
        pitch = (strides[-2] // unit + 1) * unit
        strides = (*dense_strides(shape[:-1], pitch), dtype.itemsize)
    return packed if strides == packed.strides else Layout(shape, dtype, strides)
