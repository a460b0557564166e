"""The fixtures. Each imports CUDA only when a test asks for it."""

import functools
import itertools
import types
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import pytest

from devarray import _runner
from devarray.pytest_plugin._gpu import require_gpu
from devarray.pytest_plugin._run import RUN

if TYPE_CHECKING:
    from cuda.core import Device, Stream

    from devarray import DeviceArray

_DEFAULT_STREAMS = {"legacy-default": 1, "per-thread-default": 2}
_STREAMS = (*_DEFAULT_STREAMS, "blocking", "non-blocking")
# The layouts of a test's first array, and of the rest.
_MIXED_LAYOUTS = {
    "first-misaligned": ("element-aligned", "c-order"),
    "rest-misaligned": ("c-order", "element-aligned"),
}
_LAYOUTS = (*_runner.LAYOUTS, *_MIXED_LAYOUTS)
_PROTOCOLS = ("array-interface", "dlpack-versioned", "dlpack-legacy")


def pytest_configure(config: pytest.Config) -> None:
    run = config.stash[RUN]

    # No method, because pytest takes a session-scoped one for a mistake.
    @pytest.fixture(scope="session")
    def cuda_device() -> "Device":
        """The cuda.core.Device that is current at the start of each test that asks for it."""
        require_gpu(run)
        device = run.device = _runner.watch(None)
        device.set_current()
        return device

    holder = types.ModuleType(f"{__name__}.device")
    vars(holder).update(cuda_device=cuda_device)
    config.pluginmanager.register(holder)
    config.pluginmanager.register(Fixtures(config))


def _choice(request: pytest.FixtureRequest, choices: tuple[str, ...]) -> str:
    """The fixture's parameter, which a suite may have set itself."""
    given = getattr(request, "param", None)
    if (name := str(given).lower()) not in choices:
        message = f"{request.fixturename} was given {given!r}; choose from {', '.join(choices)}"
        pytest.fail(message, pytrace=False)
    return name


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
        # The device is current, which makes this quicker than `_stream`.
        stream = _runner.watch_stream(self._use(cuda_device).create_stream())
        self.run.streams.append(stream)
        return stream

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

    @pytest.fixture(params=_STREAMS)
    def cuda_any_stream(self, cuda_device: object, request: pytest.FixtureRequest) -> "Stream":
        """Each kind of stream in turn."""
        kind, device = _choice(request, _STREAMS), self._use(cuda_device)
        if kind not in _DEFAULT_STREAMS:
            return self._stream(device, nonblocking=kind == "non-blocking")
        from cuda.core import Stream

        # A wrapper, because closing cuda.core's own object would break it for the whole process.
        return Stream.from_handle(_DEFAULT_STREAMS[kind])

    @pytest.fixture
    def cuda_held_stream(self, cuda_device: object) -> Iterator["Stream"]:
        """A stream whose work does not start until devarray reads or waits."""
        from devarray.testing import hold

        with hold(self._stream(self._use(cuda_device))) as stream:
            yield stream

    @pytest.fixture(params=_LAYOUTS)
    def cuda_any_layout(
        self, cuda_device: object, request: pytest.FixtureRequest
    ) -> Callable[..., "DeviceArray"]:
        """A function like `DeviceArray.from_numpy` that gives each memory layout in turn."""
        name = _choice(request, _LAYOUTS)
        self._use(cuda_device)
        from devarray.testing import LayoutError, with_layout

        first, rest = _MIXED_LAYOUTS.get(name, (name, name))
        layouts = itertools.chain([first], itertools.repeat(rest))

        def upload(array: Any, **options: Any) -> "DeviceArray":
            __tracebackhide__ = True
            try:
                return with_layout(array, next(layouts), **options)
            except LayoutError as error:
                reason = str(error)
            pytest.skip(reason)

        return upload

    @pytest.fixture(params=_PROTOCOLS)
    def cuda_any_protocol(
        self, cuda_device: object, request: pytest.FixtureRequest
    ) -> Callable[..., Any]:
        """A function like `DeviceArray.from_numpy` whose result has only one protocol."""
        self._use(cuda_device)
        from devarray.pytest_plugin._protocols import with_protocol

        return functools.partial(with_protocol, _choice(request, _PROTOCOLS))
