"""C arguments and results."""

import ctypes
import struct
from typing import Annotated

# Marks a 32-bit parameter, whose register has arbitrary upper bits.
Int = Annotated[int, 32]
HostFunction = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def put32(address: int, value: int) -> None:
    if address:
        ctypes.c_uint32.from_address(address).value = value


def put64(address: int, value: int) -> None:
    if address:
        ctypes.c_uint64.from_address(address).value = value


def get32(address: int) -> int:
    return ctypes.c_uint32.from_address(address).value


def get64(address: int) -> int:
    return ctypes.c_uint64.from_address(address).value


def signed(value: int) -> int:
    return ctypes.c_int32(value).value


def unpack(layout: struct.Struct, address: int) -> tuple[int, ...]:
    return layout.unpack(ctypes.string_at(address, layout.size))
