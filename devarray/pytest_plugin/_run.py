"""What the parts of the plugin share for the length of a run."""

import sys
from collections.abc import Generator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import pytest

import devarray

if TYPE_CHECKING:
    from cuda.core import Device, Stream

Wrapper = Generator[None, Any, Any]  # what a hook wrapper is


@dataclass
class Run:
    require_gpu: bool
    simulate: bool
    leaks: bool
    as_cupy: bool
    allocator: bool
    spread: bool
    device: "Device | None" = None  # what `cuda_device` gave
    streams: "list[Stream]" = field(default_factory=list)  # what fixtures made for this test
    ruined_by: str | None = None  # the test after which CUDA no longer works in this process


RUN = pytest.StashKey[Run]()


def simulated_devices() -> int:
    return devarray.simulator.installed_devices() if "devarray.simulator" in sys.modules else 0


def forget_attributes(instance: object) -> None:
    """Empty the `self` of a finished test method, which pytest keeps for the whole run."""
    getattr(instance, "__dict__", {}).clear()
