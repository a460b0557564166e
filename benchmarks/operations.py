"""The rows that are timed inside one process. Each is written once, for every library."""

import math
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

KIB, MIB = 1 << 10, 1 << 20
SMALL, LARGE = [4 * KIB], [16 * MIB]
SIZES = [4 * KIB, 300 * KIB + 12, 3 * MIB + 28, 16 * MIB, 256 * MIB, 1024 * MIB]
KERNELS = """
extern "C" __global__ void product(const float* a, const float* b, float* c, int n) {
    int row = blockIdx.y * 16 + threadIdx.y, column = blockIdx.x * 16 + threadIdx.x;
    float sum = 0;
    for (int k = 0; k < n; k++) sum += a[row * n + k] * b[k * n + column];
    c[row * n + column] = sum;
}

extern "C" __global__ void add(const float* x, const float* y, float* out, int rows, int columns,
    long long x0, long long x1, long long y0, long long y1, long long out0, long long out1) {
    int i = blockIdx.x * blockDim.x + threadIdx.x, row = i / columns, column = i % columns;
    if (row < rows)
        out[row * out0 + column * out1] = x[row * x0 + column * x1] + y[row * y0 + column * y1];
}
"""

POISON = "writes poison and guards"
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


def among_live_arrays(lib, host):
    live, test = [lib.empty(16) for _ in range(100_000)], typical_test(lib, host)
    return lambda: (test(), live)


def upload(lib, host):
    return lambda: lib.ready(lib.upload(host))


def empty(lib, host):
    return lambda: lib.ready(lib.empty(host.size))


def on_array(action):
    return lambda lib, host: partial(action, lib, lib.ready(lib.upload(host)), host)


def on_matrix(action):
    return lambda lib, host: on_array(action)(lib, host.reshape(-1, 16))


def write_a_column(lib, array, host):
    lib.write(array[:, 3], host[:, 3])
    lib.ready(array)


def scattered(write, exported):
    """A write to a fifth of the elements, before or after the array's pointer has left."""

    def prepare(lib, host):
        cp, rng = lib.cupy, np.random.default_rng(0)
        chosen = rng.random(host.size) < 0.2
        array, mask = cp.asarray(host), cp.asarray(chosen)
        indices = cp.asarray(rng.permutation(np.flatnonzero(chosen)))
        if exported:
            array.data.ptr  # noqa: B018
        return lambda: (write(cp, array, mask, indices), cp.cuda.get_current_stream().synchronize())

    return prepare


SCATTERS = {
    "a[mask] = 0": lambda cp, a, mask, ix: a.__setitem__(mask, 0),
    "a[:, ix] = 1": lambda cp, a, mask, ix: a.reshape(-1, 16).__setitem__((..., ix[:3] % 16), 1),
    "put": lambda cp, a, mask, ix: cp.put(a, ix, cp.ones(1, "f4")),
    "add.at": lambda cp, a, mask, ix: cp.add.at(a, ix, 1),
    "copyto(where=)": lambda cp, a, mask, ix: cp.copyto(a, 0, where=mask),
}


def import_dlpack(lib, array, host):
    # Behind a wrapper, because devarray needs no protocol for its own arrays.
    lib.from_dlpack(
        SimpleNamespace(__dlpack__=array.__dlpack__, __dlpack_device__=array.__dlpack_device__)
    )


def all_equal(lib, array, host):
    bool((array == array).all())


def assertion(verb, reference=np.copy):
    return lambda lib, host: partial(getattr(lib, verb), lib.upload(host), reference(host))


def matrix_product(lib, host):
    kernels, side = lib.compile(KERNELS), math.isqrt(host.size)
    config = {"grid": (side // 16, side // 16), "block": (16, 16)}

    def test():
        arrays = lib.upload(host), lib.upload(host), lib.empty(host.size)
        pointers = [array.data_ptr() for array in arrays]
        kernels.launch("product", lib.stream, *pointers, np.int32(side), **config)
        lib.download(arrays[2])

    return test


def check_an_addition(lib, host):
    kernels, rng = lib.compile(KERNELS), np.random.default_rng(0)

    def add(x, y, out, stream):
        if out.size:
            pointers = [array.data_ptr() for array in (x, y, out)]
            strides = np.int64([*x.strides, *y.strides, *out.strides]) // 4
            config = {"grid": -(-out.size // 256), "block": 256}
            kernels.launch("add", stream, *pointers, *np.int32(out.shape), *strides, **config)

    def inputs(n):
        return rng.random((n, 5), "f4"), rng.random((n, 5), "f4")

    return partial(lib.check_operation, add, np.add, inputs)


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
    *sized("typical test among 100,000 arrays", SMALL, among_live_arrays),
    Operation("check_operation of an addition", 0, check_an_addition, "", "check_operation"),
    *sized("upload", SIZES, upload),
    *sized("download", SIZES, on_array(lambda lib, a, host: lib.download(a))),
    *sized("upload sliced", LARGE, lambda lib, h: upload(lib, h.repeat(2)[::2])),
    *sized("empty", [*SMALL, 256 * MIB], empty, POISON),
    *sized("read a column", LARGE, on_matrix(lambda lib, a, _: lib.download(a[:, 3])), NO_KERNEL),
    *sized("write a column", LARGE, on_matrix(write_a_column), NO_KERNEL),
    *sized("import DLPack", SMALL, on_array(import_dlpack), "Python, where CuPy has C"),
    *sized("assert_array_equal", SMALL + LARGE, assertion("assert_equal")),
    *sized(
        "assert_allclose, values only close", SMALL + LARGE, assertion("assert_close", only_close)
    ),
    *sized("(a == b).all()", SMALL + LARGE, on_array(all_equal), ON_THE_HOST, "cupy"),
    *(
        row
        for name, write in SCATTERS.items()
        for row in sized(
            f"scatter, {name}", [4 * MIB], scattered(write, False), ON_THE_HOST, "cupy"
        )
    ),
    *sized(
        "scatter after an export, a[mask] = 0",
        [64 * KIB],
        scattered(SCATTERS["a[mask] = 0"], True),
        "a copy for each run of elements",
        "cupy",
    ),
]
PRODUCTS = [
    Operation(f"test of a {n} x {n} matrix product", 4 * n**2, matrix_product, "", "compile")
    for n in (128, 512)
]
SCRATCH = sized("allocate, fill and free", SMALL + LARGE, use_scratch, POISON)
BY_TITLE = {operation.title: operation for operation in (*ARRAYS, *PRODUCTS, *SCRATCH)}
