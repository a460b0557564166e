"""Make the streams of one test. They are closed after the check that follows its teardown."""

import pytest
from cuda.core import Device, Stream

from devarray import _runner
from devarray.pytest_plugin._gpu import require_gpu
from devarray.pytest_plugin._run import RUN

_LEGACY, _PER_THREAD = 1, 2


class Streams:
    def __init__(self, config: pytest.Config, device: object) -> None:
        run = config.stash[RUN]
        self.made = run.streams
        if run.device is not None and device is run.device:
            self.device: Device = run.device
        else:  # a suite's own `cuda_device`, which may give something else, such as torch's "cuda"
            require_gpu(config)
            self.device = _runner.watch(device if isinstance(device, Device | int) else None)
        self.device.set_current()

    def make(
        self,
        device: Device | int | None = None,
        *,
        nonblocking: bool = True,
        priority: int | None = None,
    ) -> Stream:
        device = self.device if device is None else device
        stream = _runner.new_stream(device, nonblocking, priority)
        self.made.append(stream)
        return stream

    def default(self, *, per_thread: bool) -> Stream:
        # A wrapper, because closing cuda.core's own object would break it for the whole process.
        return Stream.from_handle(_PER_THREAD if per_thread else _LEGACY)
