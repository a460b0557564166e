"""The rows that are timed inside one process. Each is written once, for every library."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

KIB, MIB = 1 << 10, 1 << 20
SMALL, SMALL_AND_LARGE = [4 * KIB], [4 * KIB, 16 * MIB]
SIZES = [64, 4 * KIB, 33 * KIB + 4, 300 * KIB + 12, MIB, 3 * MIB + 28]
SIZES += [16 * MIB, 256 * MIB, 1024 * MIB]
PRODUCT = """
extern "C" __global__ void product(const float* a, const float* b, float* c, int n) {
    int row = blockIdx.y * 16 + threadIdx.y, column = blockIdx.x * 16 + threadIdx.x;
    float sum = 0;
    for (int k = 0; k < n; k++) sum += a[row * n + k] * b[k * n + column];
    c[row * n + column] = sum;
}
"""

POISON = "writes poison and guards"
GUARDS = "writes guards, and checks them"
PYTHON = "Python, where CuPy has C"
NO_KERNEL = "a strided copy, where CuPy runs a kernel"
ON_THE_HOST = "NumPy computes it on the host"


class Operation(NamedTuple):
    title: str
    size: int  # of the float32 host array, in bytes
    prepare: Callable  # from (library, host array) to the function that is timed
    handicap: str  # why devarray is expected to lose, if it is
    verb: str  # a library without it has no cell in this row


def sized(name, sizes, prepare, handicap="", verb="finish"):
    return [Operation(f"{name}, {label(size)}", size, prepare, handicap, verb) for size in sizes]


def label(size):
    unit, name = next(pair for pair in ((MIB, "MiB"), (KIB, "KiB"), (1, "B")) if size >= pair[0])
    return f"{size // unit} {name}" + (f" + {size % unit} B" if size % unit else "")


def exported_arguments(lib, host):
    arrays = lib.upload(host), lib.upload(host), lib.empty(host.size)
    for array in arrays:
        array.__cuda_array_interface__  # noqa: B018
    return arrays


def typical_test(lib, host):
    return lambda: lib.download(exported_arguments(lib, host)[2])


def whole_test(reference):
    def prepare(lib, host):
        expected = reference(host)
        # No kernel writes the output, so the assertion reads an input.
        return lambda: lib.assert_close(exported_arguments(lib, host)[0], expected)

    return prepare


def only_close(host):
    return host * np.float32(1 + 1e-6)


def in_threads(lib, host):
    pool, test = ThreadPoolExecutor(4, initializer=lib.enter), typical_test(lib, host)
    return lambda: list(pool.map(lambda _: test(), range(100)))


def among_live_arrays(lib, host):
    live, test = [lib.empty(16) for _ in range(100_000)], typical_test(lib, host)
    return lambda: (test(), live)


def upload(lib, host):
    return lambda: lib.ready(lib.upload(host))


def make(verb):
    def prepare(lib, host):
        create = getattr(lib, verb)
        return lambda: lib.ready(create(host.size))

    return prepare


def on_array(action):
    return lambda lib, host: partial(action, lib, lib.ready(lib.upload(host)), host)


def on_matrix(action):
    return lambda lib, host: on_array(action)(lib, host.reshape(-1, 16))


def write(lib, array, host):
    lib.write(array, host)
    lib.ready(array)


def write_into_a_cube(lib, host):
    cube = host.reshape([round(math.cbrt(host.size))] * 3)
    return partial(write, lib, lib.upload(cube)[::2, ::2, ::2], cube[::2, ::2, ::2].copy())


def assign(lib, host):
    target, source = lib.upload(host), lib.upload(host)
    return lambda: (target.__setitem__(..., source), lib.ready(target))


def upload_and_close(lib, host):
    # The other libraries have no close(); their arrays are just dropped.
    return lambda: getattr(lib.ready(lib.upload(host)), "close", lambda: None)()


def import_interface(lib, array, host):
    lib.from_interface(SimpleNamespace(__cuda_array_interface__=array.__cuda_array_interface__))


def assertion(verb, reference=np.copy):
    return lambda lib, host: partial(getattr(lib, verb), lib.upload(host), reference(host))


def matrix_product(lib, host):
    from cuda.core import LaunchConfig, Program, ProgramOptions, launch

    options = ProgramOptions(arch=f"sm_{lib.stream.device.arch}")
    kernel = Program(PRODUCT, "c++", options).compile("cubin").get_kernel("product")
    side = math.isqrt(host.size)
    config = LaunchConfig(grid=(side // 16, side // 16), block=(16, 16))

    def test():
        arrays = lib.upload(host), lib.upload(host), lib.empty(host.size)
        launch(lib.stream, config, kernel, *(a.data_ptr() for a in arrays), np.int32(side))
        lib.download(arrays[2])

    return test


def use_scratch(lib, host):
    def action():
        buffer = lib.resource.allocate(host.nbytes, stream=lib.stream)
        buffer.fill(0, stream=lib.stream)
        buffer.close(lib.stream)
        lib.stream.sync()

    return action


TYPICAL = sized("typical test", [4 * KIB, 100 * KIB], typical_test)
ARRAYS = [
    *sized("a whole small test", SMALL, whole_test(np.copy)),
    *sized("a whole small test, values only close", SMALL, whole_test(only_close)),
    *TYPICAL,
    *sized("100 typical tests on 4 threads", SMALL, in_threads),
    *sized("typical test among 100,000 arrays", SMALL, among_live_arrays),
    *sized("upload", SIZES, upload),
    *sized("download", SIZES, on_array(lambda lib, a, host: lib.download(a))),
    *sized("upload F order", SMALL_AND_LARGE, lambda lib, h: upload(lib, h.reshape(16, -1).T)),
    *sized("upload sliced", SMALL_AND_LARGE, lambda lib, h: upload(lib, h.repeat(2)[::2])),
    *sized("overwrite", SIZES, on_array(write)),
    *sized("empty", SIZES, make("empty"), POISON),
    *sized("zeros", SIZES, make("zeros"), GUARDS),
    *sized("full", SIZES, make("full"), GUARDS),
    *sized("fill", SIZES, on_array(lambda lib, a, _: (lib.fill(a, 2.0), lib.ready(a))), PYTHON),
    *sized("copy", SIZES, on_array(lambda lib, a, _: lib.ready(lib.copy(a))), GUARDS),
    *sized("slice", SMALL, on_matrix(lambda lib, a, _: a[1:, ::2]), PYTHON),
    *sized("reshape", SMALL, on_matrix(lambda lib, a, _: a.reshape(-1)), PYTHON),
    *sized("transpose", SMALL, on_matrix(lambda lib, a, _: a.T), PYTHON),
    *sized("assign on the device", SMALL_AND_LARGE, assign, PYTHON),
    *sized("upload and close", SMALL_AND_LARGE, upload_and_close, "close() checks and poisons"),
    *sized(
        "read one element",
        SMALL_AND_LARGE,
        on_array(lambda lib, a, _: lib.download(a[7])),
        "also reads the guards",
    ),
    *sized(
        "read a column",
        SMALL_AND_LARGE,
        on_matrix(lambda lib, a, _: lib.download(a[:, 3])),
        NO_KERNEL,
    ),
    *sized(
        "read every other",
        SMALL_AND_LARGE,
        on_array(lambda lib, a, _: lib.download(a[::2])),
        NO_KERNEL,
    ),
    *sized(
        "write a column",
        SMALL_AND_LARGE,
        on_matrix(lambda lib, a, host: write(lib, a[:, 3], host[:, 3])),
        NO_KERNEL,
    ),
    *sized("write [::2, ::2, ::2] of a cube", [16 * KIB, 64 * MIB], write_into_a_cube, NO_KERNEL),
    *sized("export interface", SMALL, on_array(lambda lib, a, _: a.__cuda_array_interface__)),
    *sized(
        "export DLPack", SMALL, on_array(lambda lib, a, _: a.__dlpack__(max_version=(1, 0))), PYTHON
    ),
    *sized("import interface", SMALL, on_array(import_interface), PYTHON),
    *sized("import DLPack", SMALL, on_array(lambda lib, a, _: lib.from_dlpack(a)), PYTHON),
    *sized("assert_array_equal", SMALL_AND_LARGE, assertion("assert_equal")),
    *sized("assert_allclose", SMALL_AND_LARGE, assertion("assert_close")),
    *sized(
        "assert_allclose, values only close", SMALL_AND_LARGE, assertion("assert_close", only_close)
    ),
    *sized("arange", SMALL_AND_LARGE, make("arange"), ON_THE_HOST, "arange"),
    *sized(
        "(a == b).all()",
        SMALL_AND_LARGE,
        on_array(lambda lib, a, _: lib.all_equal(a, a)),
        ON_THE_HOST,
        "all_equal",
    ),
]
KERNELS = [
    Operation(
        f"test of a {side} x {side} matrix product", 4 * side**2, matrix_product, "", "stream"
    )
    for side in (128, 512)
]
SCRATCH = sized("allocate, fill and free", [4 * KIB, MIB, 16 * MIB], use_scratch, POISON)
BY_TITLE = {operation.title: operation for operation in (*ARRAYS, *KERNELS, *SCRATCH)}
