"""One call of an operation, and all that can go wrong with it."""

import contextlib
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from cuda.bindings import driver as cu
from cuda.core import Stream

from devarray import _faults, _patterns, _runner
from devarray._array import DeviceArray, allocate, as_device_array
from devarray._cuda.devices import current_context
from devarray._cuda.streams import stream_for
from devarray._errors import CudaError, MemoryCheckError
from devarray._layout import order_of
from devarray._memory import findings, heap, waits
from devarray._memory.block import is_go_between
from devarray._memory.holds import Hold
from devarray.testing._assertions import to_host
from devarray.testing._capture import capture
from devarray.testing._layouts import plan_of

_SHORTEST_HOLD = 1.0  # seconds
_ROUNDING_STEPS = 50  # of the largest expected value


@dataclass
class Sample:
    """The host's side of a call at one size."""

    size: int
    inputs: tuple[Any, ...]
    expected: tuple[np.ndarray, ...]


@dataclass
class Outcome:
    """It holds only text, so that it keeps no array alive."""

    problems: list[str] = field(default_factory=list)  # none if the call passed
    raised: type[BaseException] | None = None  # by the operation, if that is the only problem
    is_rounding: bool = False  # the only problems are tiny errors in floats
    ruined: bool = False
    seconds: float = 0


@dataclass
class Operation:
    """The caller's operation, and how to call and judge it."""

    function: Callable[..., Any]
    compare: Callable[[np.ndarray, np.ndarray], Any]
    returns: bool

    def arrays_of(self, sample: Sample) -> dict[int, np.ndarray]:
        """The arguments that become device arrays, by position from 1."""
        arguments = sample.inputs if self.returns else (*sample.inputs, *sample.expected)
        return {n: value for n, value in enumerate(arguments, 1) if isinstance(value, np.ndarray)}

    def describe_arrays(self, sample: Sample) -> str:
        arrays = [
            f"argument {n} as {a.dtype}{list(a.shape)}" + " in F order" * (order_of(a) == "F")
            for n, a in self.arrays_of(sample).items()
        ]
        return f"It was given {', '.join(arrays) or 'no arrays'}."

    def attempt(
        self,
        sample: Sample,
        stream: Stream,
        variation: str = "",
        arranged: Sequence[int] = (),
        warm_up: float = 0,
    ) -> Outcome:
        """Make one call, with the arguments in `arranged` in the layout that `variation` names.

        Raises LayoutError if that layout cannot serve them.
        """
        outcome, context = Outcome(), current_context()
        try:
            with _holding(stream, variation, warm_up) as hold:
                arguments = self._upload(sample, stream, variation, arranged)
                results = self._call(arguments, stream, variation, outcome)
                if hold and not hold.in_force:
                    outcome.problems.append(
                        "the operation did not return while its stream was held"
                    )
            cu.cuCtxSetCurrent(context)
            if damage := _damage(arguments):
                outcome.problems, outcome.raised = outcome.problems + damage, None
            if results is not None:
                results = results if self.returns else tuple(arguments[len(sample.inputs) :])
                self._judge(results, sample, outcome)
                for result in results if self.returns else ():
                    _poison(result, arguments)
        except CudaError as error:
            fatal = _runner.fatal_error()
            outcome.problems = [_faults.describe_fatal(fatal) if fatal else str(error)]
            outcome.raised, outcome.ruined = None, bool(fatal)
        finally:
            cu.cuCtxSetCurrent(context)  # the operation may have switched devices
        return outcome

    def _upload(
        self, sample: Sample, stream: Stream, variation: str, arranged: Sequence[int]
    ) -> list[Any]:
        arguments = [*sample.inputs, *(() if self.returns else sample.expected)]
        first_output = len(sample.inputs) + 1
        for number, host in self.arrays_of(sample).items():
            layout = variation if number in arranged else None
            flip = is_transposed(host, layout)
            host = host.T if flip else host
            plan, values = (
                plan_of(host, layout or "c-order"),
                host if number < first_output else None,
            )
            is_shared = variation == "in-place" and number == 1
            array = allocate(DeviceArray, plan, values, stream_for(stream), None, not is_shared)
            _runner.allow_writes(array)  # torch, JAX and numba refuse read-only arrays
            arguments[number - 1] = array.T if flip else array
        if variation == "in-place":
            arguments[first_output - 1] = arguments[0]
        return arguments

    def _call(
        self, arguments: list[Any], stream: Stream, variation: str, outcome: Outcome
    ) -> tuple[Any, ...] | None:
        """What the operation returned, as a tuple; None if it raised."""
        start = time.monotonic()
        try:
            with capture(stream) if variation == "capture" else contextlib.nullcontext():
                result = self.function(*arguments, stream)
        except (Exception, MemoryCheckError) as error:
            outcome.problems.append(f"{type(error).__name__}: {error}{_raised_at(error)}")
            outcome.raised = type(error)
            return None
        outcome.seconds = time.monotonic() - start
        return tuple(result) if isinstance(result, tuple | list) else (result,)

    def _judge(self, results: tuple[Any, ...], sample: Sample, outcome: Outcome) -> None:
        problems, is_tiny = outcome.problems, not outcome.problems
        count, wanted = sum(result is not None for result in results), len(sample.expected)
        if not len(results) == count == wanted:
            problems.append(f"the operation returned {count} arrays, and the reference {wanted}")
            return
        for number, (result, expected) in enumerate(zip(results, sample.expected, strict=True), 1):
            name = f"result {number}" if self.returns else f"argument {len(sample.inputs) + number}"
            actual = np.asarray(to_host(result, None)[0])
            if problem := self._mismatch(actual, expected):
                problems.append(f"{name}: {problem}")
                is_tiny = is_tiny and _differ_by_rounding(actual, expected)
        outcome.is_rounding = is_tiny and bool(problems)

    def _mismatch(self, actual: np.ndarray, expected: np.ndarray) -> str | None:
        if not np.can_cast(actual.dtype, expected.dtype, "equiv"):
            return f"it is {actual.dtype} but the reference gave {expected.dtype}"
        try:
            verdict = self.compare(actual, expected.copy())
        except AssertionError as error:
            return str(error).strip() or "compare raised AssertionError"
        return None if verdict is None or np.all(verdict) else "compare returned False"


def _differ_by_rounding(actual: np.ndarray, expected: np.ndarray) -> bool:
    is_alike = (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if not (is_alike and actual.size and actual.dtype.kind in "fc"):
        return False
    with np.errstate(all="ignore"):
        bound = _ROUNDING_STEPS * np.finfo(actual.dtype).eps * np.abs(expected).max()
        return bool(np.abs(actual - expected).max() < bound)


def _raised_at(error: BaseException) -> str:
    places = [
        f"\nraised at {frame.f_code.co_filename}:{line}"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if not is_go_between(module := frame.f_globals.get("__name__")) and module != "contextlib"
    ]
    return places[-1] if places else ""


def _poison(result: Any, arguments: list[Any]) -> None:
    """A library's pool may give this memory to the next call, which must not find the answer."""
    array = as_device_array(result)
    if array is None or array.readonly or not array._open().placement.borrowed:
        return
    blocks = [each._open() for each in arguments if isinstance(each, DeviceArray)]
    if not any(b.layout.low <= array._address - b.address < b.layout.high for b in blocks):
        array.fill(np.frombuffer(_patterns.poison(array.dtype), array.dtype)[0])


def is_transposed(host: np.ndarray, layout: str | None) -> bool:
    """A column-major array stays so in most layouts, by being the transpose of a row-major one."""
    return order_of(host) == "F" and layout not in ("c-order", "f-order")


@contextlib.contextmanager
def _holding(stream: Stream, variation: str, warm_up: float) -> Iterator[Hold | None]:
    if variation != "hold":
        yield None
        return
    try:
        yield Hold(stream_for(stream), _SHORTEST_HOLD + 2 * warm_up)
    finally:
        waits.release_holds(warn=False)


def _damage(arguments: list[Any]) -> list[str]:
    """Wait, check all that the call could have reached, and take the findings."""
    for each in heap.in_use:
        each.check(everything=False, ends_round=False)
    numbered = reversed(list(enumerate(arguments, 1)))
    names = {a._block: f"argument {n}" for n, a in numbered if isinstance(a, DeviceArray)}
    reports = [
        f"{names[block]}: {report.splitlines()[0]}" if block in names else report
        for (block, _), report in findings.unreported.copy().items()
    ]
    findings.take()
    return reports
