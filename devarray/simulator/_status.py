"""The driver's error codes."""

import enum


class Status(enum.IntEnum):
    INVALID_VALUE = 1
    OUT_OF_MEMORY = 2
    NOT_INITIALIZED = 3
    INVALID_DEVICE = 101
    INVALID_CONTEXT = 201
    INVALID_HANDLE = 400
    NOT_READY = 600
    ILLEGAL_ADDRESS = 700
    NOT_SUPPORTED = 801
    UNKNOWN = 999


class Refusal(Exception):
    """Ends a driver call with a status other than success."""


def require(condition: object, status: Status = Status.INVALID_VALUE) -> None:
    if not condition:
        raise Refusal(status)
