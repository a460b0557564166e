"""`check_operation`: each variation has a fault that only it catches, and a correct twin."""

import functools
import re
import threading
import tracemalloc

import numpy as np
import pytest
from check_support import checks, used_memory
from cuda.bindings import driver as cu
from cuda.core import Device
from kernel_support import kernels
from support import Interface, Wrapped, memcpy, memset, ok, peek, run_python

import devarray
from devarray import DeviceArray, MemoryCheckError, _runner, simulator
from devarray.testing import LAYOUTS, SIZES, VARIATIONS, assert_array_equal, check_operation

FEW = (0, 1, 32, 33)
NO_LAYOUTS = {"skip": LAYOUTS, "sizes": FEW}


def matrix(n, order="C"):
    return np.random.default_rng(n).random((n, 4), "f4").copy(order)


def launch(kernel, x, y, stream):
    if x.size:
        strides = np.array([*x.strides, *y.strides], "i8") // 4
        arguments = x.data_ptr(), y.data_ptr(), *np.int32(x.shape), *strides
        kernels.launch(kernel, stream, *arguments, grid=-(-x.size // 256), block=256)


twice = functools.partial(launch, "strided")


def check(operation, inputs=matrix, **options):
    if isinstance(operation, str):
        operation = functools.partial(launch, operation)
    return check_operation(operation, lambda x: 2 * x, inputs, **{"sizes": FEW} | options)


def report(operation, *arguments, **options):
    with pytest.raises(AssertionError) as caught:
        check(operation, *arguments, **options)
    return str(caught.value)


def failed(text):
    return re.findall(r"^([a-z-]+), from size", text, re.M)


def is_capturing(stream):
    return bool(ok(cu.cuStreamIsCapturing(stream.handle)))


def test_a_correct_operation_passes_every_variation():
    result = check("vectorised", sizes=SIZES, in_place=True)
    lacking = {"other-device"} if len(Device.get_all_devices()) < 2 else set()
    assert set(result.passed) == set(VARIATIONS) - lacking
    assert (result.sizes, result.refused, set(result.not_applicable)) == (list(SIZES), {}, lacking)
    assert {0, 1, 2, 31, 33, 255, 257, 1023, 1025} < set(SIZES)
    assert max(SIZES) > 65_536


def uses_a_side_stream_unless_capturing(x, y, stream):
    twice(x, y, stream if is_capturing(stream) else _runner.new_stream(stream.device, True, None))


def waits_unless_capturing(x, y, stream):
    twice(x, y, stream)
    if not is_capturing(stream):
        stream.sync()


def order(first, then):
    """`then.wait(first)`, which in cuda-core 1.2.0 works only on the current device."""
    ok(cu.cuCtxPushCurrent(ok(cu.cuStreamGetCtx(first.handle))))
    event = first.record()
    ok(cu.cuCtxPopCurrent())
    then.wait(event)


def never_joins(x, y, stream):
    side = _runner.new_stream(stream.device, True, None)
    order(stream, side)
    twice(x, y, side)


def launches_no_blocks(x, y, stream):
    kernels.launch("correct", stream, 0, 0, np.int32(0), grid=x.size, block=1)
    twice(x, y, stream)


FAULTS = [
    ("has_a_16_bit_index", {"sizes": SIZES}, "sizes, from size 16411: .* 65537: .* too small"),
    ("drops_the_tail", {}, "sizes, from size 1: fails at 1, 33: the part after the last whole"),
    ("scribbles_on_x", {"sizes": (32, 257)}, "sizes, .*\n  argument 1: .* to read-only float32"),
    (launches_no_blocks, {}, "sizes, from size 0: fails only when the size is 0"),
    ("assumes_one_order", {}, "f-order, from size 32: .* argument 1 or 2 is column-major"),
    (
        "assumes_one_order",
        {"inputs": lambda n: matrix(n, "F")},
        "c-order, from size 32: .* argument 1 or 2 is row-major",
    ),
    ("assumes_unit_steps", {}, "gaps, from size 32: fails only when argument 1 has a gap"),
    ("loses_the_sign", {}, "(?s)reversed, .* argument 1 has negative strides.* outside an array"),
    (
        "ignores_the_pitch",
        {"inputs": lambda n: np.random.default_rng(n).random((n, 5), "f4")},
        "padded-rows, from size 32: fails only when argument 1 has padded rows: its row stride is",
    ),
    ("has_32_bit_offsets", {}, "far-apart, from size 32: .* argument 1 .* 32-bit offset"),
    (uses_a_side_stream_unless_capturing, {}, "hold, .* another stream.*\n.*\n.* never written"),
    (waits_unless_capturing, {}, "hold, .* the host waits\n.* did not return while"),
    (never_joins, {}, "capture, from size 32: .*\n.* left a side stream unjoined"),
    (
        "clears_first",
        {"in_place": True},
        "in-place, from size 32: .* after writing it\n  argument 2",
    ),
]


@pytest.mark.parametrize(("operation", "options", "expected"), FAULTS)
def test_only_one_variation_catches_each_fault(operation, options, expected):
    text = report(operation, **options)
    (name, *others) = failed(text)
    assert not others, text
    assert re.search(expected, text), text
    assert text.startswith("1 variation failed\n")
    assert text.endswith("pass sizes=." if name == "sizes" else f'pass skip=["{name}"].')
    assert "passed: " in text
    if operation is not waits_unless_capturing:
        assert check(operation, **options, skip=name).skipped == [name]


def computes_on_the_current_device(x, y, stream):
    side = Device().create_stream()
    order(stream, side)
    twice(x, y, side)
    order(side, stream)


@pytest.mark.parametrize(
    ("operation", "variation", "error"),
    [
        ("'checks_only_x'", "element-aligned", "argument 2 is aligned only.*MISALIGNED_ADDRESS"),
        ("'peeks_ahead'", "strict", "past an end.*ILLEGAL_ADDRESS"),
        ("'peeks_behind'", "strict-start", "before a start.*ILLEGAL_ADDRESS"),
        pytest.param(
            "computes_on_the_current_device",
            "other-device",
            "uses the current device.*ILLEGAL_ADDRESS",
            marks=pytest.mark.needs_gpu(devices=2),
        ),
    ],
)
def test_a_fault_that_ruins_the_context_is_named(operation, variation, error):
    text = run_python(f"from test_operation import *; print(report({operation}))")
    assert failed(text) == [variation]
    assert re.search(error, text, re.S), text
    assert ("not run, as the context is ruined: " in text) == (variation != "strict-start")
    assert "passed: sizes, c-order" in text


def test_it_keeps_going_and_is_repeatable():
    def ignores_strides(x, y, stream):
        memcpy(y.data_ptr(), x.data_ptr(), x.nbytes, stream)

    texts = []
    for _ in range(2):
        with pytest.raises(AssertionError) as caught:
            check_operation(ignores_strides, np.copy, matrix, sizes=FEW)
        texts.append(str(caught.value))
    assert failed(texts[0]) == ["f-order", "gaps", "reversed", "padded-rows", "far-apart"]
    assert [line for line in texts[0].splitlines() if line[:1] != " "] == [
        line for line in texts[1].splitlines() if line[:1] != " "
    ]


@pytest.mark.parametrize(
    ("operation", "problem"),
    [
        (lambda x, y, stream: None, "argument 2: .* never written"),
        (lambda x, y, stream: 1 / 0, "ZeroDivisionError: division by zero"),
        ("writes_row_after", "argument 2: 4 bytes were written past the end"),
    ],
)
def test_if_the_plainest_call_fails_it_says_only_that(operation, problem):
    text = report(operation, refuses=ZeroDivisionError)
    assert re.match(f"(?s)the plainest call fails, at size 32:\n  {problem}", text)
    assert "skip" not in text


def contiguous_only(x, y, stream):
    if not (x.size and x.flags.c_contiguous and y.flags.c_contiguous):
        raise NotImplementedError("only dense arrays with elements")
    twice(x, y, stream)


def test_an_exception_fails_unless_refuses_names_it():
    awkward = ["f-order", "gaps", "reversed", "padded-rows", "far-apart"]
    for refuses in ((), KeyError):
        text = report(contiguous_only, refuses=refuses)
        assert failed(text) == ["sizes", *awkward]
        assert text.count("If it is right to refuse, pass refuses=NotImplementedError.") == 6
    result = check(contiguous_only, refuses=(KeyError, RuntimeError))
    assert list(result.refused) == ["size 0", *awkward]
    assert not set(result.passed) & set(awkward)
    assert "padded-rows, far-apart (NotImplementedError: only dense" in str(result)


def test_refuses_excuses_neither_an_ordinary_size_nor_damage():
    def picky(x, y, stream):
        if len(x) == 33 or not x.flags.c_contiguous:
            memset(x.data_ptr(), 0, 4 * (len(x) == 32), stream)
            raise ValueError("no")
        twice(x, y, stream)

    skip = [name for name in LAYOUTS if name != "gaps"]
    assert failed(report(picky, refuses=ValueError, skip=skip)) == ["sizes", "gaps"]


def test_the_result_says_what_did_not_apply():
    def copy(x, y, stream):
        for at in range(len(x)):
            memcpy(y[at].data_ptr(), x[at].data_ptr(), 4, stream)

    def reference(x):
        return x + 0 * x.max()

    result = check_operation(copy, reference, lambda n: np.arange(n, dtype="i4"), sizes=(0, 1, 3))
    assert result.sizes == [1, 3]
    assert result.not_applicable["size 0"].startswith("the reference raised ValueError")
    assert {"f-order", "padded-rows", "in-place"} <= result.not_applicable.keys()
    assert {"gaps", "reversed", "far-apart"} <= set(result.passed)


def test_outputs_start_as_poison_and_inputs_are_exported_as_writable():
    seen = set()

    def look(x, y, stream):
        if y.size and not is_capturing(stream):
            first = peek(y.data_ptr(), 4, _runner.new_stream(stream.device, True, None))
            seen.add((first, x.__cuda_array_interface__["data"][1]))
            x.__dlpack__(stream=-1)  # the legacy capsule, which JAX asks for
        twice(x, y, stream)

    check(look, skip="other-device")
    assert seen == {(DeviceArray.empty(1, "f4").to_numpy().tobytes(), False)}


def test_other_inputs_pass_as_they_are_and_there_may_be_several_outputs():
    def split(x, count, label, head, first, stream):
        assert (count, label) == (np.int64(1), "label")
        memcpy(head.data_ptr(), x.data_ptr(), head.nbytes, stream)
        memcpy(first.data_ptr(), x.data_ptr(), 4, stream)

    def reference(x, count, label):
        outputs = x[:count].copy(), x[0, 0]
        x[...] = 0  # it may change its own inputs
        return outputs

    inputs = lambda n: (matrix(n), np.int64(1), "label")  # noqa: E731
    assert check_operation(split, reference, inputs, **NO_LAYOUTS).sizes == [1, 32, 33]


def test_an_operation_may_return_arrays_of_any_library():
    def returning(kernel, wrap=Wrapped):
        def operation(x, stream):
            y = DeviceArray.empty(x.shape, x.dtype, stream=stream)
            launch(kernel, x, y, stream)
            return wrap(y)

        return operation

    assert "capture" in check(returning("strided"), returns=True).passed
    assert "\n  result 1: arrays are not close" in report(returning("loses_the_sign"), returns=True)
    for wrap, count in ((lambda y: None, 0), (lambda y: (y, y), 2)):
        text = report(returning("strided", wrap), returns=True)
        assert f"returned {count} arrays, and the reference 1" in text


def test_a_result_from_a_pool_cannot_pass_on_the_last_calls_answer():
    memory = int(ok(cu.cuMemAlloc(1024)))

    def pooled(x, stream):
        interface = {"version": 3, "shape": x.shape, "typestr": "<f4", "data": (memory, False)}
        if x.flags.c_contiguous:
            y = DeviceArray.from_cuda_array_interface(Interface(interface), stream=stream)
            twice(x, y, stream)
        return Interface(interface)

    text = report(pooled, returns=True, sizes=[32], skip=["other-device", "hold", "capture"])
    assert failed(text) == ["f-order", "gaps", "reversed", "padded-rows", "far-apart"]
    ok(cu.cuMemFree(memory))


def test_a_result_may_be_another_librarys_view_of_an_input():
    def view(x, stream):
        return Wrapped(x[::-1])

    options = {"returns": True, "sizes": FEW, "skip": "capture"}
    assert "gaps" in check_operation(view, lambda x: x[::-1], matrix, **options).passed


def test_a_result_must_have_the_references_dtype():
    with pytest.raises(AssertionError, match="result 1: it is float32 but .* gave float64"):
        check_operation(lambda x, stream: x, np.float64, matrix, returns=True)


def test_outputs_are_row_major_unless_an_input_is_not():
    def transpose(x, y, stream):
        assert y.flags.c_contiguous
        twice(x.T, y, stream)

    assert check_operation(transpose, lambda x: 2 * x.T, matrix, **NO_LAYOUTS).passed
    text = report(lambda x, y, stream: None, lambda n: matrix(n, "F"))
    assert text.endswith("argument 2 as float32[32, 4] in F order.")


def test_streams_are_checked_on_a_size_past_one_block():
    def strays_when_large(x, y, stream):
        twice(x, y, stream if len(x) < 256 else _runner.new_stream(stream.device, True, None))

    text = report(strays_when_large, sizes=(32, 33, 257, 4099, 4101), skip=LAYOUTS)
    assert re.findall(r"^(\w+), from size (\d+)", text, re.M) == [
        ("hold", "4099"),
        ("capture", "4099"),
    ]


def test_rounding_is_not_taken_for_a_wrong_tail():
    def reference(x):
        return 2 * x + np.float32(4e-6) * (len(x) == 33)

    with pytest.raises(AssertionError, match="sizes, from size 33: .* rounding: if so, pass rtol="):
        check_operation(twice, reference, matrix, rtol=0, atol=1e-6, **NO_LAYOUTS)


def test_an_exception_gets_its_line_and_no_kernels_diagnosis():
    text = report(contiguous_only)
    assert "gaps, from size 32: raises when argument 1 or 2 has a gap after each element\n" in text
    assert f"raised at {__file__}:{contiguous_only.__code__.co_firstlineno + 2}\n" in text


def test_tolerances_and_comparisons():
    def nearly(**options):
        return check_operation(twice, lambda x: 2.001 * x, matrix, **NO_LAYOUTS, **options)

    for options in ({}, {"compare": assert_array_equal}, {"compare": np.allclose}):
        with pytest.raises(AssertionError, match="the plainest call fails"):
            nearly(**options)
    assert nearly(rtol=1e-3, atol=0).passed
    assert nearly(compare=np.allclose, rtol=1e-3).passed
    assert check(twice, lambda n: matrix(n) * np.float32("nan"), **NO_LAYOUTS).passed


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"operation": 3}, "operation is int; pass a function"),
        ({"operation": lambda x, stream: None}, "operation must take 2 inputs and outputs"),
        ({"reference": None}, "reference is NoneType"),
        ({"reference": lambda x: None}, "reference gave None"),
        ({"reference": lambda x, y: x}, "reference works at none .* TypeError"),
        ({"inputs": matrix(3)}, "inputs is ndarray"),
        ({"inputs": lambda n: [1]}, "inputs gave list"),
        ({"sizes": [1, -1]}, "sizes has -1"),
        ({"sizes": [1.5]}, "sizes has 1.5"),
        ({"sizes": []}, "sizes is .*; pass at least one above 0"),
        ({"skip": ["holds"]}, "skip has 'holds'; pass names from sizes, c-order"),
        ({"refuses": "ValueError"}, "refuses has 'ValueError'; pass exception classes"),
        ({"refuses": MemoryCheckError}, "refuses has"),
        ({"rtol": 1e-3}, "rtol is 0.001 but atol is None"),
        ({"rtol": -1, "atol": 0}, "rtol is -1"),
        ({"compare": assert_array_equal, "atol": 1}, "compare must take .* with atol"),
        ({"returns": True, "in_place": True}, "in_place .* cannot go with returns=True"),
        ({"in_place": True, "reference": np.sum}, "in_place needs a first input with"),
    ],
)
def test_bad_arguments_are_named_before_anything_runs(changes, message):
    def operation(x, y, stream):
        pytest.fail("it ran")

    arguments = {"operation": operation, "reference": np.copy, "inputs": matrix} | changes
    with pytest.raises((TypeError, ValueError), match=message):
        check_operation(**arguments)


@pytest.mark.simulated
@pytest.mark.parametrize("kernel", ["strided", "loses_the_sign", "writes_row_after"])
def test_it_leaves_the_device_the_level_and_memory_as_it_found_them(kernel):
    def switches_device(x, y, stream):
        launch(kernel, x, y, stream)
        Device(1).set_current()

    def run():
        with simulator.trace() as trace:
            try:
                check(switches_device)
            except AssertionError:
                assert kernel != "strided"
        return [sum(word in call for call in trace.calls) for word in words]

    words = "StreamCreateWith", "StreamDestroy", "cuMemMap", "cuMemUnmap"
    _runner.release_memory()
    before = used_memory()
    created, destroyed, mapped, unmapped = run()
    assert (Device().device_id, _runner.checks()) == (0, "on")
    assert (created, mapped) == (destroyed, unmapped)
    assert used_memory() - before < 1 << 20
    _runner.release_memory()
    assert used_memory() == before


def test_with_checks_off_it_leaves_them_off():
    levels = set()

    def operation(x, y, stream):
        levels.add(_runner.checks())
        twice(x, y, stream)

    with checks("off"):
        result = check(operation)
    assert levels == {"off"}
    assert result.not_applicable["strict"] == "checks are off"


def test_earlier_damage_is_not_blamed_on_the_operation(cuda_stream):
    memset(DeviceArray.zeros(1, "u1").data_ptr(), 0, 2, cuda_stream)
    with pytest.raises(MemoryCheckError, match="uint8"):
        check(twice)


def test_a_librarys_scratch_is_checked_too():
    def with_scratch(x, y, stream):
        scratch = devarray.CheckedMemoryResource(stream.device).allocate(8)
        memset(int(scratch.handle), 0, 8 + (len(x) == 33), stream)
        twice(x, y, stream)

    assert re.search("sizes, from size 33: .*\n.* of uint8.*\n.* scratch =", report(with_scratch))


def test_under_strict_checks_a_refused_copy_is_explained():
    def copies_too_much(x, y, stream):
        twice(x, y, stream)
        if x.size and x.flags.c_contiguous:  # it reads the guard, which nothing else shows
            scratch = DeviceArray.empty(x.nbytes + 4, "u1", stream=stream)
            memcpy(scratch.data_ptr(), x.data_ptr(), x.nbytes + 4, stream)

    text = report(copies_too_much)
    assert failed(text) == ["strict"]
    assert "a driver copy or fill that reaches outside an array" in text


def test_memory_stays_bounded_when_the_inputs_grow_as_a_cube():
    def copy(x, y, stream):
        memcpy(y.data_ptr(), x.data_ptr(), x.nbytes, stream)

    tracemalloc.start()
    try:
        result = check_operation(copy, np.copy, lambda n: np.ones((n, n, n)), skip=LAYOUTS)
        assert tracemalloc.get_traced_memory()[1] < 32 << 20
    finally:
        tracemalloc.stop()
    assert max(result.sizes) == 33
    assert "16 MiB" in result.not_applicable["sizes from 255"]


def test_it_works_on_a_thread_with_no_context():
    results = []
    thread = threading.Thread(target=lambda: results.append(check(twice, **NO_LAYOUTS)))
    thread.start()
    thread.join()
    assert "hold" in results[0].passed
