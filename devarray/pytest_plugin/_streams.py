"""The streams of one test."""

import contextlib

from cuda.core import Device, Stream

from devarray import _runner

_LEGACY, _PER_THREAD = 1, 2


class Streams:
    def __init__(self, device: object) -> None:
        # A suite's own `cuda_device` fixture may give something else, such as torch's "cuda".
        self.device = _runner.watch(device if isinstance(device, Device | int) else None)
        self.device.set_current()
        self.made: list[Stream] = []

    def make(
        self,
        device: Device | int | None = None,
        *,
        nonblocking: bool = True,
        priority: int | None = None,
    ) -> Stream:
        stream = _runner.new_stream(
            self.device if device is None else device, nonblocking, priority
        )
        self.made.append(stream)
        return stream

    def default(self, *, per_thread: bool) -> Stream:
        # A wrapper, because closing cuda.core's own object would break it for the whole process.
        return Stream.from_handle(_PER_THREAD if per_thread else _LEGACY)

    def close(self, *, wait: bool) -> None:
        made, self.made = self.made, []
        with contextlib.ExitStack() as stack:
            for stream in made:
                stack.callback(stream.close)
            for stream in made if wait else ():
                _runner.wait(stream)
