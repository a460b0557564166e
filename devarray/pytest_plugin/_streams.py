"""The streams of one test."""

import contextlib

from cuda.core import Device, Stream

from devarray._context import LEGACY, PER_THREAD, Lane, gpu_for, lane_for
from devarray._heap import heap_of


def use_device(device: Device | int | None) -> Device:
    """Have the check after each test wait for `device`, even if it holds no array."""
    return Device(heap_of(gpu_for(device)).gpu.ordinal)


class Streams:
    def __init__(self, device: object) -> None:
        # A suite's own `cuda_device` fixture may give something else, such as torch's "cuda".
        self.device = use_device(device if isinstance(device, Device | int) else None)
        self.device.set_current()
        self.made: list[tuple[Stream, Lane]] = []

    def make(
        self,
        device: Device | int | None = None,
        *,
        nonblocking: bool = True,
        priority: int | None = None,
    ) -> Stream:
        gpu = heap_of(gpu_for(self.device if device is None else device)).gpu
        stream = gpu.create_stream(nonblocking=nonblocking, priority=priority)
        self.made.append((stream, lane_for(stream)))
        return stream

    def default(self, *, per_thread: bool) -> Stream:
        # A wrapper, because closing cuda.core's own object would break it for the whole process.
        return Stream.from_handle(PER_THREAD if per_thread else LEGACY)

    def close(self, *, wait: bool) -> None:
        made, self.made = self.made, []
        with contextlib.ExitStack() as stack:
            for stream, _ in made:
                stack.callback(stream.close)
            for _, lane in made if wait else ():
                with lane.gpu.current():
                    heap_of(lane.gpu).wait(lane.handle)
