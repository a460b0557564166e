"""What the driver knows of an address."""

from typing import NamedTuple

from cuda.bindings import driver as cu

from devarray._cuda.driver import ok

# DLPack's codes for where memory lives.
CPU, CUDA, PINNED, MANAGED = 1, 2, 3, 13


class Residence(NamedTuple):
    """The allocation around an address. For mapped pages, that is their whole reservation."""

    kind: int
    ordinal: int | None
    start: int
    end: int
    mapped: bool  # false for an address that is only reserved


_NAMES = "MEMORY_TYPE", "IS_MANAGED", "MAPPED", "DEVICE_ORDINAL", "RANGE_START_ADDR", "RANGE_SIZE"
_ATTRIBUTES = [getattr(cu.CUpointer_attribute, f"CU_POINTER_ATTRIBUTE_{name}") for name in _NAMES]
_KINDS = {0: CPU, 1: PINNED}


def residence_of(address: int) -> Residence:
    values = ok(cu.cuPointerGetAttributes(len(_ATTRIBUTES), _ATTRIBUTES, address))
    memory_type, managed, mapped, ordinal, start, size = map(int, values)
    kind = MANAGED if managed else _KINDS.get(memory_type, CUDA)
    return Residence(kind, ordinal, start, start + size, bool(mapped))
