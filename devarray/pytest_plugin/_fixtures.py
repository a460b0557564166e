"""The fixtures. Each imports CUDA only when a test asks for it."""

import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import pytest

from devarray import _runner
from devarray.pytest_plugin._gpu import require_gpu
from devarray.pytest_plugin._options import RUN

if TYPE_CHECKING:
    from cuda.core import Device, Stream

    from devarray.pytest_plugin._streams import Streams


@pytest.fixture(scope="session")
def cuda_device(pytestconfig: pytest.Config) -> "Device":
    """The cuda.core.Device that is current at the start of each test that asks for it."""
    require_gpu(pytestconfig)
    device = pytestconfig.stash[RUN].device = _runner.watch(None)
    device.set_current()
    return device


# The public fixtures share this private one, so a user's fixture can replace any of them alone.
@pytest.fixture
def _devarray_streams(cuda_device: object, pytestconfig: pytest.Config) -> Iterator["Streams"]:
    run = pytestconfig.stash[RUN]
    if run.device is None:
        require_gpu(pytestconfig)
    from devarray.pytest_plugin._streams import Streams

    streams = Streams(cuda_device)
    yield streams
    streams.close(wait=not run.broken_by)


@pytest.fixture
def cuda_stream_factory(_devarray_streams: "Streams") -> Callable[..., "Stream"]:
    """`make(device=None, *, nonblocking=True, priority=None)`; teardown closes the streams."""
    return _devarray_streams.make


@pytest.fixture
def cuda_stream(_devarray_streams: "Streams") -> "Stream":
    """A new non-blocking cuda.core.Stream, waited for and closed at teardown."""
    return _devarray_streams.make()


@pytest.fixture(params=["legacy-default", "per-thread-default", "blocking", "non-blocking"])
def cuda_any_stream(request: pytest.FixtureRequest, _devarray_streams: "Streams") -> "Stream":
    """Each kind of stream in turn."""
    if request.param.endswith("default"):
        return _devarray_streams.default(per_thread=request.param == "per-thread-default")
    return _devarray_streams.make(nonblocking=request.param == "non-blocking")


@pytest.fixture
def cuda_held_stream(_devarray_streams: "Streams") -> Iterator["Stream"]:
    """A stream whose work does not start until devarray reads or waits."""
    from devarray.testing import hold

    with hold(_devarray_streams.make()) as stream:
        yield stream


@pytest.fixture(params=_runner.LAYOUTS)
def cuda_any_layout(
    request: pytest.FixtureRequest, _devarray_streams: object
) -> Callable[..., Any]:
    """A function like `DeviceArray.from_numpy` that gives each memory layout in turn."""
    from devarray.pytest_plugin._variants import with_layout

    return functools.partial(with_layout, request.param)


@pytest.fixture(params=["array-interface", "dlpack-versioned", "dlpack-legacy"])
def cuda_any_protocol(
    request: pytest.FixtureRequest, _devarray_streams: object
) -> Callable[..., Any]:
    """A function like `DeviceArray.from_numpy` whose result has one protocol and nothing else."""
    from devarray.pytest_plugin._variants import with_protocol

    return functools.partial(with_protocol, request.param)
