"""`check_operation`: which calls to make, and what their failures have in common."""

import contextlib
import functools
import inspect
import itertools
import math
import operator
import textwrap
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from cuda.core import Stream

from devarray import _faults, _runner
from devarray._cuda.devices import gpu_for
from devarray._errors import LayoutError
from devarray._layout import order_of
from devarray._memory.heaps import check
from devarray._runner import LAYOUTS
from devarray._values import host_array
from devarray.testing._assertions import assert_close
from devarray.testing._layouts import plan_of
from devarray.testing._tolerance import given_tolerance
from devarray.testing._trial import Operation, Outcome, Sample, is_transposed

SIZES = (0, 1, 2, 31, 32, 33, 255, 256, 257, 1023, 1024, 1025, 4099, 16_411, 65_537)
VARIATIONS = (
    "sizes", *LAYOUTS, "hold", "capture", "other-device", "in-place", "strict", "strict-start"
)  # fmt: skip
_MOST_BYTES = 16 << 20  # of all the arrays of one call, at the default sizes
_USUAL_SIZE, _LARGE_SIZE = 32, 4099
_MOST_LINES = 4
# These find their bugs by faults, after which nothing else can run.
_LAST = "element-aligned", "other-device", "strict", "strict-start"
_ROUNDING = "the errors are small enough to be rounding: if so, pass rtol= and atol="

# How a variation differs from the plain call, and the bug that it is made to catch.
_CAUSES = {
    "c-order": ("is row-major", "column-major order is assumed"),
    "f-order": ("is column-major", "row-major order is assumed"),
    "gaps": ("has a gap after each element", "its strides are ignored"),
    "reversed": ("has negative strides", "they are ignored, or kept in unsigned integers"),
    "element-aligned": ("is aligned only to its element", "a vector load or store assumes more"),
    "padded-rows": ("has padded rows", "its row stride is ignored"),
    "far-apart": ("spans over 2**32 elements", "a 32-bit offset, or an ignored stride"),
    "hold": ("on a held stream", "some work runs on another stream, or the host waits"),
    "capture": ("in a graph capture", "it does more than queue work on the stream"),
    "other-device": ("on a device that is not current", "it uses the current device"),
    "in-place": ("when the output is the input", "it reads an element after writing it"),
    "strict": ("when arrays end at unmapped memory", "it reads or writes past an end"),
    "strict-start": ("when arrays start at unmapped memory", "it reads or writes before a start"),
}


@dataclass
class Result:
    """What `check_operation` did. A variation that ran only in part is also in a dictionary."""

    sizes: list[int] = field(default_factory=list)  # that passed
    passed: list[str] = field(default_factory=list)
    refused: dict[str, str] = field(default_factory=dict)  # each with the exception
    not_applicable: dict[str, str] = field(default_factory=dict)  # each with the reason
    skipped: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        lines = {
            "passed": self.passed,
            "sizes that passed": list(map(str, self.sizes)),
            "refused": _by_reason(self.refused),
            "did not apply": _by_reason(self.not_applicable),
            "skipped": self.skipped,
        }
        return "\n".join(f"{title}: {', '.join(items)}" for title, items in lines.items() if items)


def _by_reason(reasons: dict[str, str]) -> list[str]:
    groups = itertools.groupby(reasons, reasons.__getitem__)
    return [f"{', '.join(names)} ({reason})" for reason, names in groups]


def check_operation(
    operation: Callable[..., Any],
    reference: Callable[..., Any],
    inputs: Callable[[int], Any],
    *,
    sizes: Iterable[int] = SIZES,
    skip: Iterable[str] | str = (),
    refuses: type[Exception] | Iterable[type[Exception]] = (),
    returns: bool = False,
    in_place: bool = False,
    rtol: float | None = None,
    atol: float | None = None,
    compare: Callable[..., object] = assert_close,
) -> Result:
    """Call `operation(*inputs, *outputs, stream)` in each of `VARIATIONS`, against `reference`.

    `inputs(n)` gives an array or a tuple for size n. With `returns`, the operation gets no outputs
    and returns them. `refuses` has the exceptions by which it may decline a layout, size 0 or
    another device. Raises one AssertionError that lists every variation that failed.
    """
    __tracebackhide__ = True
    functions = {
        "operation": operation,
        "reference": reference,
        "inputs": inputs,
        "compare": compare,
    }
    for name, function in functions.items():
        if not callable(function):
            raise TypeError(f"{name} is {type(function).__name__}; pass a function")
    if returns and in_place:
        raise ValueError("in_place needs an output to pass, so it cannot go with returns=True")
    run = _Run(
        Operation(operation, _comparison(compare, rtol, atol), bool(returns)),
        functools.partial(_sample, reference, inputs),
        _parse_sizes(sizes),
        _parse_refuses(refuses),
        _parse_skip(skip),
        bool(in_place),
    )
    if report := run.run():
        raise AssertionError(report)
    return run.result


def _listed(value: Any, name: str, is_valid: Callable[[Any], bool], rule: str) -> list[Any]:
    items = [value] if isinstance(value, str | type) or not np.iterable(value) else list(value)
    for item in items:
        if not is_valid(item):
            raise ValueError(f"{name} has {item!r}; pass {rule}")
    return items


def _parse_sizes(sizes: Any) -> tuple[int, ...]:
    def is_size(size: Any) -> bool:
        return isinstance(size, int | np.integer) and not isinstance(size, bool) and bool(size >= 0)

    listed = _listed(sizes, "sizes", is_size, "integers that are 0 or more")
    if not any(listed):
        raise ValueError(f"sizes is {listed}; pass at least one above 0")
    return tuple(sorted(set(map(operator.index, listed))))


def _parse_skip(skip: Any) -> list[str]:
    rule = f"names from {', '.join(VARIATIONS)}"
    names = _listed(skip, "skip", VARIATIONS.__contains__, rule)
    return [name for name in VARIATIONS if name in names]


def _parse_refuses(refuses: Any) -> tuple[type[Exception], ...]:
    def is_exception(kind: Any) -> bool:
        return isinstance(kind, type) and issubclass(kind, Exception)

    return tuple(_listed(refuses, "refuses", is_exception, "exception classes"))


def _comparison(compare: Callable[..., object], rtol: Any, atol: Any) -> Callable[..., object]:
    options = {name: value for name, value in (("rtol", rtol), ("atol", atol)) if value is not None}
    given_tolerance(options.get("rtol", 0), options.get("atol", 0), False)
    if compare is assert_close:
        if len(options) == 1:
            raise ValueError(f"rtol is {rtol} but atol is {atol}; pass both, or neither")
        options["equal_nan"] = True  # poison still fails
    _require_signature(compare, "compare", "(actual, expected)", 2, options)
    return functools.partial(compare, **options)


def _require_signature(function: Any, name: str, form: str, count: int, options: dict) -> None:
    try:
        inspect.signature(function, follow_wrapped=False).bind(*range(count), **options)
    except ValueError:  # it is written in C, and does not say
        pass
    except TypeError as error:
        with_options = f" with {' and '.join(options)}" if options else ""
        raise TypeError(f"{name} must take {form}{with_options}: {error}") from None


def _sample(reference: Callable[..., Any], inputs: Callable[[int], Any], size: int) -> Sample | str:
    """The reason, if the reference raises."""
    try:
        made = inputs(size)
    except Exception as error:
        error.add_note(f"Raised by inputs({size}). To leave that size out, pass sizes=.")
        raise
    if not isinstance(made, tuple | np.ndarray):
        raise TypeError(f"inputs gave {type(made).__name__}; return a NumPy array or a tuple")
    given = tuple(
        _own_copy(value, "inputs") for value in (made if isinstance(made, tuple) else [made])
    )
    try:
        answer = reference(*(_own_copy(value, "inputs") for value in given))
    except Exception as error:
        return f"the reference raised {type(error).__name__}: {error}"
    answers = answer if isinstance(answer, tuple) else [answer]
    has_f_input = any(order_of(value) == "F" for value in given if isinstance(value, np.ndarray))
    order = None if has_f_input else "C"  # NumPy's own order may be an accident
    expected = tuple(_own_copy(np.asarray(each), "reference", order) for each in answers)
    if not expected or any(array.dtype.hasobject for array in expected):
        raise TypeError(f"reference gave {answer!r}; return an array or a tuple of arrays")
    return Sample(size, given, expected)


def _own_copy(value: Any, caller: str, order: Any = None) -> Any:
    if not isinstance(value, np.ndarray):
        return value
    return host_array(value, caller).copy(order or order_of(value))


def _nbytes(sample: Sample) -> list[int]:
    return [a.nbytes for a in (*sample.inputs, *sample.expected) if isinstance(a, np.ndarray)]


def _expected_bytes(history: dict[int, list[int]], size: int) -> float:
    """What the arrays would take, if each goes on growing by the same power of the size."""
    last = max(history, default=0)
    first = max((earlier for earlier in history if 0 < 2 * earlier <= last), default=0)
    if not first:
        return 0
    steps = math.log(size / last) / math.log(last / first)
    pairs = zip(history[first], history[last], strict=False)
    return sum(now * (now / max(before, 1)) ** steps for before, now in pairs)


class _Ruined(Exception):
    """Nothing more can run."""


@dataclass
class _Run:
    operation: Operation
    make_sample: Callable[[int], Sample | str]
    sizes: tuple[int, ...]
    refuses: tuple[type[Exception], ...]
    skip: list[str]
    in_place: bool
    result: Result = field(default_factory=Result)
    failures: dict[str, str] = field(default_factory=dict)
    # Samples that passed. Vector paths and tails fail differently, so one is odd and one is not.
    samples: dict[bool, Sample] = field(default_factory=dict)
    large: Sample | None = None  # scans, sorts and reductions take another path past one block

    def run(self) -> str:
        """The report, or "" if all is well."""
        plain = self._plainest_sample()
        self.result.skipped, gpu = self.skip, gpu_for(None)
        check()  # so that earlier damage is not laid at this operation's door
        todo = sorted(
            (name for name in VARIATIONS if name not in self.skip), key=_LAST.__contains__
        )
        self.samples[bool(plain.size % _USUAL_SIZE)] = plain
        with gpu.callers_scope():
            with _new_stream(gpu.ordinal) as stream:
                outcome = self.operation.attempt(plain, stream)
            with contextlib.suppress(_Ruined):
                while todo and not outcome.problems:
                    self._vary(todo.pop(0), plain, gpu.ordinal)
        if not _runner.fatal_error():
            check()  # which also releases the arrays of the last call
        if outcome.problems:
            lines = [f"the plainest call fails, at size {plain.size}:", _shown(outcome, None)]
            lines += [_ROUNDING.capitalize()] * outcome.is_rounding
            return "\n".join([*lines, self.operation.describe_arrays(plain)])
        return self._report(todo) if self.failures else ""

    def _plainest_sample(self) -> Sample:
        reasons = []
        for size in sorted(filter(None, self.sizes), key=lambda size: abs(size - _USUAL_SIZE))[:5]:
            if isinstance(sample := self.make_sample(size), Sample):
                break
            reasons.append(f"at size {size}, {sample}")
        else:
            raise ValueError(f"reference works at none of the usual sizes: {reasons[0]}")
        count = len(sample.inputs) + (0 if self.operation.returns else len(sample.expected))
        form = f"{count} inputs and outputs by position, and then a stream"
        _require_signature(self.operation.function, "operation", form, count + 1, {})
        if self.in_place and not _can_share(sample):
            raise ValueError("in_place needs a first input with the first output's shape and dtype")
        return sample

    def _vary(self, name: str, plain: Sample, ordinal: int) -> None:
        if reason := self._obstacle(name):
            self.result.not_applicable[name] = reason
            return
        if name == "other-device":
            ordinal = (ordinal + 1) % _runner.require_devices()
        with _new_stream(ordinal) as stream:
            if name == "sizes":
                self._try_sizes(plain, stream)
            elif name in LAYOUTS:
                self._try_layout(name, stream)
            else:
                self._try_setting(name, stream)

    def _obstacle(self, name: str) -> str | None:
        if name == "other-device" and _runner.require_devices() < 2:
            return "there is one device"
        if name == "in-place" and not self.in_place:
            return "in_place is False"
        return "checks are off" if "strict" in name and _runner.checks() == "off" else None

    def _try_sizes(self, plain: Sample, stream: Stream) -> None:
        """This is also the warm-up, and it chooses the samples for the other variations."""
        history: dict[int, list[int]] = {}
        failed: dict[int, Outcome] = {}
        for size in self.sizes:
            if self.sizes == SIZES and _expected_bytes(history, size) > _MOST_BYTES:
                reason = f"the arrays would pass {_MOST_BYTES >> 20} MiB"
                self.result.not_applicable[f"sizes from {size}"] = reason
                break
            sample = plain if size == plain.size else self.make_sample(size)
            if isinstance(sample, str):
                self.result.not_applicable[f"size {size}"] = sample
                continue
            history[size] = _nbytes(sample)
            outcome = self.operation.attempt(sample, stream)
            if not outcome.problems:
                self.result.sizes.append(size)
                self._keep(sample)
            elif size or not self._is_refusal("size 0", outcome):
                failed[size] = outcome
                if outcome.ruined:
                    break
        if failed:
            size, cause = min(failed), _cause_of_sizes(failed, self.result.sizes)
            self._fail("sizes", size, cause, failed[size], may_refuse=not size, last=outcome)
        else:
            self.result.passed.append("sizes")

    def _keep(self, sample: Sample) -> None:
        if sample.size % 2 and sample.size <= _LARGE_SIZE:
            self.large = sample
        if sample.size and (sample.size % 2 or not sample.size % _USUAL_SIZE):
            kept = self.samples.get(is_odd := bool(sample.size % 2))
            if not kept or kept.size < _USUAL_SIZE <= sample.size or kept.size < sample.size < 32:
                self.samples[is_odd] = sample

    def _in_order(self, *more: Sample | None) -> list[Sample]:
        by_size = {sample.size: sample for sample in (*self.samples.values(), *more) if sample}
        return [by_size[size] for size in sorted(by_size)]

    def _try_layout(self, name: str, stream: Stream) -> None:
        """Each array by itself, and then all of them."""
        failed: dict[tuple[int, ...], tuple[int, Outcome]] = {}
        has_run, reason = False, "it changes none of the arrays"
        for sample in self._in_order():
            numbers = []
            for number, host in self.operation.arrays_of(sample).items():
                try:
                    numbers += [number] if _changes(name, host) else []
                except LayoutError as error:
                    reason = str(error)
            choices = [(number,) for number in numbers] + [tuple(numbers)] * (len(numbers) > 1)
            for arranged in [choice for choice in choices if choice not in failed]:
                try:
                    outcome = self.operation.attempt(sample, stream, name, arranged)
                except LayoutError as error:
                    self.result.not_applicable[name] = str(error)
                    continue
                if not outcome.problems:
                    has_run = True
                elif not self._is_refusal(name, outcome):
                    failed[arranged] = sample.size, outcome
                    if outcome.ruined:
                        return self._fail_layout(name, failed, outcome)
        if failed:
            self._fail_layout(name, failed, outcome)
        elif has_run:
            self.result.passed.append(name)
        elif name not in self.result.refused:
            self.result.not_applicable.setdefault(name, reason)

    def _fail_layout(
        self, name: str, failed: dict[tuple[int, ...], tuple[int, Outcome]], last: Outcome
    ) -> None:
        alone = sorted(arranged[0] for arranged in failed if len(arranged) == 1)
        who = f"argument {' or '.join(map(str, alone))}" if alone else "every array"
        size, outcome = next(iter(failed.values()))
        how, bug = _CAUSES[name]
        cause = (
            f"raises when {who} {how}" if outcome.raised else f"fails only when {who} {how}: {bug}"
        )
        self._fail(name, size, cause, outcome, may_refuse=True, last=last)

    def _try_setting(self, name: str, stream: Stream) -> None:
        fallbacks = _runner.strict_fallbacks()
        for sample in self._in_order(self.large):
            outcome = Outcome()
            if name in ("hold", "capture"):  # a library may set up each stream at its first use
                outcome = self.operation.attempt(sample, stream)
            if not outcome.problems and (name != "in-place" or _can_share(sample)):
                with _runner.checks_at(name if "strict" in name else None):
                    outcome = self.operation.attempt(sample, stream, name, (), outcome.seconds)
            may_refuse = name == "other-device"
            if outcome.problems and may_refuse and self._is_refusal(name, outcome):
                return
            if outcome.problems:
                if "strict" in name and _faults.may_be_refusal(Exception(*outcome.problems)):
                    outcome.problems.insert(1, _faults.REFUSED_UNDER_STRICT)
                cause = "fails only {}: {}".format(*_CAUSES[name])
                return self._fail(name, sample.size, cause, outcome, may_refuse, last=outcome)
        if "strict" in name and _runner.strict_fallbacks() > fallbacks:
            self.result.not_applicable[name] = "the device had no pages for strict checks"
        else:
            self.result.passed.append(name)

    def _is_refusal(self, name: str, outcome: Outcome) -> bool:
        if is_refusal := bool(outcome.raised and issubclass(outcome.raised, self.refuses)):
            self.result.refused.setdefault(name, outcome.problems[0].splitlines()[0])
        return is_refusal

    def _fail(
        self, name: str, size: int, cause: str, outcome: Outcome, may_refuse: bool, last: Outcome
    ) -> None:
        """`outcome` is that of the smallest size, and `last` that of the latest call."""
        cause = _ROUNDING if outcome.is_rounding else cause
        lines = [f"{name}, from size {size}: {cause}", _shown(outcome)]
        if may_refuse and outcome.raised and issubclass(outcome.raised, Exception):
            lines.append(f"  If it is right to refuse, pass refuses={outcome.raised.__name__}.")
        if last.ruined and last is not outcome:
            lines.append(_shown(last))
        self.failures[name] = "\n".join(lines)
        if last.ruined:
            raise _Ruined

    def _report(self, not_run: list[str]) -> str:
        count, first = len(self.failures), next(iter(self.failures))
        remedy = "a size that does not apply, pass sizes="
        if first != "sizes":
            remedy = f'a variation that does not apply, pass skip=["{first}"]'
        ending = [
            str(self.result),
            f"not run, as the context is ruined: {', '.join(not_run)}" if not_run else "",
            f"To leave out {remedy}.",
        ]
        title = f"{count} variation{'s' * (count > 1)} failed"
        return "\n\n".join([title, *self.failures.values(), "\n".join(filter(None, ending))])


@contextlib.contextmanager
def _new_stream(ordinal: int) -> Iterator[Stream]:
    stream = _runner.new_stream(ordinal, True, None)
    try:
        yield stream
    finally:
        with warnings.catch_warnings(action="ignore"):  # cuda.core warns in a ruined context
            stream.close()


def _can_share(sample: Sample) -> bool:
    first, output = next(iter(sample.inputs), None), sample.expected[0]
    return isinstance(first, np.ndarray) and (first.shape, first.dtype) == (
        output.shape,
        output.dtype,
    )


def _changes(name: str, host: np.ndarray) -> bool:
    """Whether a layout puts the elements anywhere else than the plain call does."""
    host = host.T if is_transposed(host, name) else host
    strides = plan_of(host, name).layout.strides
    differs = any(
        n > 1 and s != t for n, s, t in zip(host.shape, strides, host.strides, strict=True)
    )
    return bool(host.size) and (differs or name in ("c-order", "element-aligned"))


def _cause_of_sizes(failed: dict[int, Outcome], passed: list[int]) -> str:
    if list(failed) == [0]:
        return "fails only when the size is 0: empty arrays need a path that launches nothing"
    sizes = f"fails at {', '.join(map(str, failed))}"
    if failed[min(failed)].raised:
        return sizes
    if passed and min(filter(None, failed)) > max(passed):
        return f"{sizes}: it may cover only one block or tile, or a grid or a counter is too small"
    if all(size % _USUAL_SIZE for size in failed if size):
        return f"{sizes}: the part after the last whole tile or vector may be mishandled"
    return f"{sizes}: a bound that depends on the size may be wrong"


def _shown(outcome: Outcome, lines: int | None = _MOST_LINES) -> str:
    """The first problems, and the first lines of each."""
    shown = [line for text in outcome.problems[:_MOST_LINES] for line in text.splitlines()[:lines]]
    return textwrap.indent("\n".join(shown), "  ")
