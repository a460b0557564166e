"""The fixtures. Each imports CUDA only when a test asks for it."""

import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import pytest

from devarray import _runner
from devarray.pytest_plugin._gpu import require_gpu
from devarray.pytest_plugin._run import RUN

if TYPE_CHECKING:
    from cuda.core import Device, Stream

_DEFAULT_STREAMS = {"legacy-default": 1, "per-thread-default": 2}


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(Fixtures(config))


@pytest.fixture(scope="session")
def cuda_device(request: pytest.FixtureRequest) -> "Device":
    """The cuda.core.Device that is current at the start of each test that asks for it."""
    run = request.config.stash[RUN]
    require_gpu(run)
    device = run.device = _runner.watch(None)
    device.set_current()
    return device


class Fixtures:
    """The others rest on `cuda_device` alone, so a user's fixture can replace any one of them.

    They are methods because asking pytest for `request` costs more than making a stream.
    """

    def __init__(self, config: pytest.Config) -> None:
        self.run = config.stash[RUN]

    def _use(self, device: Any) -> "Device":
        """Make current what `cuda_device` gave. A suite's own may give, say, torch's "cuda"."""
        if device is None or device is not self.run.device:
            require_gpu(self.run)
            from cuda.core import Device

            device = _runner.watch(device if isinstance(device, Device | int) else None)
        device.set_current()
        return device

    def _stream(
        self, device: "Device | int", nonblocking: bool = True, priority: int | None = None
    ) -> "Stream":
        stream = _runner.new_stream(device, nonblocking, priority)
        self.run.streams.append(stream)
        return stream

    @pytest.fixture
    def cuda_stream(self, cuda_device: object) -> "Stream":
        """A new non-blocking cuda.core.Stream, waited for and closed at teardown."""
        return self._stream(self._use(cuda_device))

    @pytest.fixture
    def cuda_stream_factory(self, cuda_device: object) -> Callable[..., "Stream"]:
        """`make(device=None, *, nonblocking=True, priority=None)`; teardown closes the streams."""
        default = self._use(cuda_device)

        def make(
            device: "Device | int | None" = None,
            *,
            nonblocking: bool = True,
            priority: int | None = None,
        ) -> "Stream":
            return self._stream(default if device is None else device, nonblocking, priority)

        return make

    @pytest.fixture(params=[*_DEFAULT_STREAMS, "blocking", "non-blocking"])
    def cuda_any_stream(self, cuda_device: object, request: pytest.FixtureRequest) -> "Stream":
        """Each kind of stream in turn."""
        device = self._use(cuda_device)
        if request.param not in _DEFAULT_STREAMS:
            return self._stream(device, nonblocking=request.param == "non-blocking")
        from cuda.core import Stream

        # A wrapper, because closing cuda.core's own object would break it for the whole process.
        return Stream.from_handle(_DEFAULT_STREAMS[request.param])

    @pytest.fixture
    def cuda_held_stream(self, cuda_device: object) -> Iterator["Stream"]:
        """A stream whose work does not start until devarray reads or waits."""
        from devarray.testing import hold

        with hold(self._stream(self._use(cuda_device))) as stream:
            yield stream

    @pytest.fixture(params=_runner.LAYOUTS)
    def cuda_any_layout(
        self, cuda_device: object, request: pytest.FixtureRequest
    ) -> Callable[..., Any]:
        """A function like `DeviceArray.from_numpy` that gives each memory layout in turn."""
        self._use(cuda_device)
        from devarray.testing import LayoutError, with_layout

        def upload(array: Any, **options: Any) -> Any:
            try:
                return with_layout(array, request.param, **options)
            except LayoutError as error:
                pytest.skip(str(error))

        return upload

    @pytest.fixture(params=["array-interface", "dlpack-versioned", "dlpack-legacy"])
    def cuda_any_protocol(
        self, cuda_device: object, request: pytest.FixtureRequest
    ) -> Callable[..., Any]:
        """A function like `DeviceArray.from_numpy` whose result has only one protocol."""
        self._use(cuda_device)
        from devarray.pytest_plugin._variants import with_protocol

        return functools.partial(with_protocol, request.param)
