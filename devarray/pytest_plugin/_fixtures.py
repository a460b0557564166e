"""The fixtures. Each imports CUDA only when a test asks for it.

They rest on `cuda_device` alone, so a user's fixture can replace any one of them.
"""

import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import pytest

from devarray import _runner
from devarray.pytest_plugin._gpu import require_gpu
from devarray.pytest_plugin._run import RUN

if TYPE_CHECKING:
    from cuda.core import Device, Stream

    from devarray.pytest_plugin._streams import Streams


def _use(device: object, request: pytest.FixtureRequest) -> "Streams":
    from devarray.pytest_plugin._streams import Streams

    return Streams(request.config, device)


@pytest.fixture(scope="session")
def cuda_device(request: pytest.FixtureRequest) -> "Device":
    """The cuda.core.Device that is current at the start of each test that asks for it."""
    require_gpu(request.config)
    device = request.config.stash[RUN].device = _runner.watch(None)
    device.set_current()
    return device


@pytest.fixture
def cuda_stream_factory(
    cuda_device: object, request: pytest.FixtureRequest
) -> Callable[..., "Stream"]:
    """`make(device=None, *, nonblocking=True, priority=None)`; teardown closes the streams."""
    return _use(cuda_device, request).make


@pytest.fixture
def cuda_stream(cuda_device: object, request: pytest.FixtureRequest) -> "Stream":
    """A new non-blocking cuda.core.Stream, waited for and closed at teardown."""
    return _use(cuda_device, request).make()


@pytest.fixture(params=["legacy-default", "per-thread-default", "blocking", "non-blocking"])
def cuda_any_stream(cuda_device: object, request: pytest.FixtureRequest) -> "Stream":
    """Each kind of stream in turn."""
    streams = _use(cuda_device, request)
    if request.param.endswith("default"):
        return streams.default(per_thread=request.param == "per-thread-default")
    return streams.make(nonblocking=request.param == "non-blocking")


@pytest.fixture
def cuda_held_stream(cuda_device: object, request: pytest.FixtureRequest) -> Iterator["Stream"]:
    """A stream whose work does not start until devarray reads or waits."""
    from devarray.testing import hold

    with hold(_use(cuda_device, request).make()) as stream:
        yield stream


@pytest.fixture(params=_runner.LAYOUTS)
def cuda_any_layout(cuda_device: object, request: pytest.FixtureRequest) -> Callable[..., Any]:
    """A function like `DeviceArray.from_numpy` that gives each memory layout in turn."""
    _use(cuda_device, request)
    from devarray.pytest_plugin._variants import with_layout

    return functools.partial(with_layout, request.param)


@pytest.fixture(params=["array-interface", "dlpack-versioned", "dlpack-legacy"])
def cuda_any_protocol(cuda_device: object, request: pytest.FixtureRequest) -> Callable[..., Any]:
    """A function like `DeviceArray.from_numpy` whose result has one protocol and nothing else."""
    _use(cuda_device, request)
    from devarray.pytest_plugin._variants import with_protocol

    return functools.partial(with_protocol, request.param)
