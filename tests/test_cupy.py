"""Written once: these run on devarray.cupy and, with a GPU, on real CuPy as the reference."""

import copy
import ctypes
import itertools
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cuda.bindings import driver as cu
from support import Interface, ok, run_python, same, sample

from devarray import DeviceArray

HOST = sample((3, 4), "f4") + 1


@pytest.fixture(
    params=["devarray.cupy", pytest.param("cupy", marks=pytest.mark.needs_gpu(kernels=True))]
)
def cp(request):
    return pytest.importorskip(request.param)


EXPRESSIONS = """
    xp.arange(2, 11, 3)
    xp.arange(4, dtype=xp.float16)
    xp.linspace(0, 1, 5)
    xp.zeros((2, 3))
    xp.ones(3, bool)
    xp.full((2, 2), 7)
    xp.full(2, 1.9, xp.int8)
    xp.full((2, 2), xp.arange(2))
    xp.full_like(a, 3, dtype="i2")
    xp.zeros_like(a, shape=5)
    xp.ones_like(a.T)
    xp.eye(3)
    xp.array([[1, 2]], ndmin=3)
    xp.array([a[0], a[1]])
    xp.asarray(a, "i8")
    xp.asarray(2.5)
    a + 1
    2 ** a[0, :2].astype("i8").clip(0, 9)
    a * a[0]
    a / xp.zeros_like(a)
    a + np.float64(1)
    -a % 7
    abs(-a)
    (a > 20) & ~(a == 50)
    a @ a.T
    a.sum()
    a.max(axis=0, keepdims=True)
    a.argmin()
    (a == a).all()
    a.astype("i1").cumsum()
    a.T.copy()
    a.T.flatten()
    a.T.reshape(-1)
    a.reshape(6, 2, order="F")
    a[1, 2]
    a[a > 30]
    a[[2, 0], 1:]
    a[..., xp.asarray([1, 3])]
    a[xp.asarray(1)]
    a[xp.asarray(1) : xp.asarray(3)]
    a.imag
    a.flat[5]
    xp.flip(a[0, 0])
    xp.diag(a[0])
    xp.sort(a, axis=0)
    xp.where(a > 30, a, 0)
    xp.concatenate([a, a])
    xp.trim_zeros(xp.arange(7) % 3)
    xp.trim_zeros(xp.arange(7) % 3, "b")
    xp.einsum("ii", a[:, :3])
    xp.unique(a, return_counts=True)[1]
    xp.nonzero(a > 30)[1]
    xp.count_nonzero(a)
    xp.array_equal(a, a)
    xp.allclose(a, a + 1)
    xp.add.reduce(a)
    xp.r_[a[0], a[1]]
    xp.linalg.norm(a, 1)
    np.sum(a, axis=1)
    np.maximum(a, 30)
    np.stack([a, a])
    np.zeros(2, like=a)
    xp.apply_along_axis(xp.sum, 0, a)
    xp.apply_along_axis(lambda row, k: (row.min(), row.max() + k), 0, a, a[0, 0])
    xp.apply_over_axes(lambda x, axis: (a * x).sum(axis), a, 1)
    xp.broadcast_to(array=a[0], shape=(2, 4))
    xp.require(a[:, :2], requirements="C")
    a[[[]]]
    a[True, 1:]
    a.flat[9:2:-3]
    xp.array(list(a.T.flat))
    a[::-1].take([[2, 0]], axis=0)
    xp.take(a.T, xp.asarray([5, 1]))
    xp.mgrid[: a.argmin() + 2, 1:3]
    xp.fromfunction(lambda i, k: xp.asarray(i) * k, (4,), k=a[0])
    a.astype("i4") // 7 + a.astype("i4") % -7
"""


@pytest.mark.parametrize("expression", [line.strip() for line in EXPRESSIONS.strip().splitlines()])
def test_results_are_numpys_on_the_device(cp, expression):
    result = eval(expression, {"xp": cp, "np": np, "a": cp.asarray(HOST)})
    with np.errstate(all="ignore"):
        expected = eval(expression, {"xp": np, "np": np, "a": HOST})
    assert type(result) is cp.ndarray
    same(result.get(), np.asarray(expected))


VIEWS = """
    a[1:, ::-2]; a[1, 2, ...]; a.T; a.ravel(); a.T.ravel("K"); a.reshape(2, -1); a.view("f4");
    a.real; a.imag; a.swapaxes(0, 1); a[:1].squeeze(); xp.ravel(a); xp.reshape(a, (6, 2));
    xp.flip(a); xp.flipud(a); xp.rot90(a); xp.real(a); xp.imag(a); xp.transpose(a);
    xp.moveaxis(a, 0, 1); xp.expand_dims(a, 1); xp.atleast_3d(a); xp.split(a, 2, axis=1)[1];
    xp.asarray(a); xp.ascontiguousarray(a); xp.asfortranarray(a.T); a.astype("c8", copy=False);
    xp.trim_zeros(a[1, ::-2]); xp.linalg.matrix_transpose(a[::2]);
    xp.einsum("ii->i", a[::-1, :3]); xp.einsum("ij->ji", a[:, ::2]);
    np.flip(a, 1); xp.lib.stride_tricks.as_strided(a, (2, 2), (8, 40))
"""
VIEWS = [view.strip() for view in VIEWS.split(";")]


@pytest.mark.parametrize("expression", VIEWS)
def test_writes_through_views_reach_the_array(cp, expression):
    host = HOST * np.complex64(1 + 2j)
    array = cp.asarray(host)
    view, expected = (
        eval(expression, {"xp": m, "np": np, "a": a}) for m, a in ((cp, array), (np, host))
    )
    same(view.get(), expected)
    view[...] = expected[...] = -1
    same(array.get(), host)


COPIES = """
    a[0, ::2].ravel(); a[0, ::-1].ravel(); xp.ravel(xp.broadcast_to(a[0, 0], 3));
    a.flatten(); xp.diag(a); xp.diag(a, 1); a.astype("i4").round(); xp.around(a); a[xp.asarray(1)];
    a.flat[2]; a.flat[:]; a.take(1, 0); xp.tile(a, 1); xp.roll(a, 0); xp.resize(a, (3, 4));
    xp.require(a, requirements="O"); xp.asarray(a[:, ::2], order="A"); xp.concatenate([a]);
    a[:, 1].ravel("K")
"""


@pytest.mark.parametrize("dtype", ["i4", "f4"])
@pytest.mark.parametrize("expression", [expression.strip() for expression in COPIES.split(";")])
def test_copies_are_contiguous_and_apart(cp, expression, dtype):
    host = HOST.astype(dtype)
    array = cp.asarray(host)
    result = eval(expression, {"xp": cp, "a": array})
    assert result.flags.c_contiguous
    assert not cp.may_share_memory(result, array)
    same(result.get(), np.asarray(eval(expression, {"xp": np, "a": host})))


def test_some_functions_give_back_their_argument(cp):
    array = cp.asarray(HOST)
    for result in (cp.real(array), array.conj(), cp.diff(array, 0), cp.atleast_2d(array)):
        assert result is array
    pairs = cp.asarray(HOST.astype("c8"))[:, ::2]
    assert cp.shares_memory(cp.real_if_close(pairs), pairs)
    assert cp.may_share_memory(pairs.real, pairs.imag)
    assert not cp.shares_memory(pairs.real, pairs.imag)


def test_sequences_of_results_have_cupys_type(cp):
    line = cp.arange(3)
    for sparse in (False, True):
        assert type(cp.meshgrid(line, line, sparse=sparse, copy=False)) is tuple
    for listed in (cp.atleast_2d(line, line), cp.ogrid[:2, :3], cp.gradient(cp.eye(3))):
        assert type(listed) is list


def test_ravel_in_memory_order(cp):
    rng, host = np.random.default_rng(0), np.arange(24).reshape(2, 3, 4)
    for _ in range(60):
        key = tuple(
            slice(None, *[(None, 1), (None, -1), (1, 1)][i]) for i in rng.integers(3, size=3)
        )
        axes = rng.permutation(3).tolist()
        view, expected = (
            xp.broadcast_to(xp.asarray(host)[key], host.shape).transpose(axes) for xp in (cp, np)
        )
        for order in "CFAK":
            same(view.ravel(order).get(), expected.ravel(order))
            same(view.flatten(order).get(), expected.flatten(order))


def random_key(rng, shape):
    key, axis = [], 0
    while axis < len(shape) and rng.random() < 0.85:
        length, kind = shape[axis], rng.integers(7)
        if kind == 0:
            key.append(None)
            continue
        if kind == 1 and not any(item is ... for item in key):
            key.append(...)
            return (*key, rng.permutation(shape[-1])[:2])
        if kind == 2:
            key.append(int(rng.integers(-length, length)))
        elif kind == 3:
            key.append(rng.permutation(length)[:2].reshape(rng.choice([1, 2]), -1) - length)
        elif kind == 4:
            masked = shape[axis : axis + rng.integers(1, 3)]
            key.append(rng.permutation(np.prod(masked)).reshape(masked) < 2)
            axis += len(masked) - 1
        else:
            key.append(slice(int(rng.integers(length)), None, int(rng.choice([1, 2, -1]))))
        axis += 1
    return tuple(key)


def test_any_index_reads_and_writes_what_numpys_does(cp):
    rng, compared = np.random.default_rng(0), 0
    for _ in range(300):
        host = np.arange(240).reshape(4, 5, 3, 4)
        array = cp.asarray(host)
        view, expected = (a[::-1, 1::2].transpose(2, 0, 3, 1) for a in (array, host))
        key = random_key(rng, view.shape)
        try:
            values = np.array(expected[key])
        except IndexError:
            with pytest.raises(IndexError):
                view[key]
            continue
        same(view[key].get(), values)
        view[key], expected[key] = cp.asarray(-values), -values
        same(array.get(), host)
        compared += 1
    assert compared > 200


def test_views_that_numpy_makes_read_only(cp):
    array = cp.zeros((2, 2))
    views = [cp.broadcast_to(array, (3, 2, 2)), array.diagonal()]
    views += [cp.broadcast_arrays(array[0], array)[0], cp.einsum("ii->i", array)]
    array.fill(4)
    assert all((view == 4).all() for view in views)


STATEMENTS = """
    a += 1; a *= a[0]; a[1:] -= a[:-1].copy(); xp.add(a, 1, out=a); xp.sqrt(a * a, a);
    a[:, ::2].fill(3); a.sort(); a[a > 30] = 0; a[[0, 2]] = a[1]; a[0] = 2;
    a[:] = a[0].astype("i2");
    a[0] = a[1:2]; xp.copyto(a, a[1].copy()); xp.copyto(a, 0, where=a > 30);
    xp.fill_diagonal(a, 9); xp.put(a, xp.asarray([1]), 5); xp.add.at(a, xp.asarray([0, 0]), 1);
    a.copy().sum(axis=0, out=a[0]); a.flat[::2] = 1; a.real = 2; np.negative(a, out=a);
    xp.copyto(src=a[1].copy(), dst=a); xp.dot(a[0], a[1], out=a[2, 0, ...]);
    a.flat[7] = 0; a.T.put([1, 7, -1], [5, 6]); xp.place(a, a > 30, xp.asarray([1, 2], "f4"));
    xp.putmask(a, a > 30, a * 2); xp.put_along_axis(a, a.argsort(1)[:, :1], -1, 1);
    xp.add.at(a, ([0, 0, 2], slice(1, 3)), a[0, :2].copy()); a[:, [3, 0]] += 1; a.clip(9, 50, a)
"""


@pytest.mark.parametrize("statement", [statement.strip() for statement in STATEMENTS.split(";")])
def test_in_place_changes_keep_the_address(cp, statement):
    array, host = cp.asarray(HOST), HOST.copy()
    names, address = {"xp": cp, "np": np, "a": array}, array.data.ptr
    exec(statement, names)
    exec(statement, {"xp": np, "np": np, "a": host})
    assert names["a"] is array
    assert array.data.ptr == address
    same(array.get(), host)


def test_where_cupy_differs_from_numpy(cp):
    array = cp.arange(3)
    assert array[[1, 3]].tolist() == array.take(cp.asarray([1, 3])).tolist() == [1, 0]
    array[[4]] = 9
    assert array.tolist() == [0, 9, 2]
    assert cp.asarray([-1, np.inf], "f4").astype("u4").tolist() == [0, 2**32 - 1]
    keys = sample(500, "i4") % 3
    same(cp.argsort(cp.asarray(keys)).get(), keys.argsort(kind="stable"))
    assert cp.asarray(HOST.astype(">f4")).dtype == np.float32
    for mixed in (np.asarray, lambda a: a + np.ones(3), lambda a: np.ones(3) * a):
        with pytest.raises(TypeError):
            mixed(array)
    with pytest.raises(TypeError):
        array += 0.5
    with pytest.raises(ValueError, match="Unsupported dtype"):
        cp.asarray(np.array([None]))


# In each, `h` is a forgotten upload. CuPy raises whatever its code happens to.
FORGOTTEN = """
    xp.concatenate([a, h]); xp.stack((h, a)); np.concatenate([a, h]); xp.where(a > 1, a, h);
    xp.dot(a, h); a.dot(h); a @ h; xp.outer(h, a); xp.linalg.solve(xp.eye(3), h); xp.linalg.qr(h);
    xp.fft.fft(h); xp.cumsum(h); xp.sin(h); a.clip(h, None); xp.searchsorted(a, h); xp.isin(a, h);
    xp.extract(a > 1, h); xp.broadcast_to(h, (2, 3)); xp.ascontiguousarray(h); xp.array([a, h]);
    xp.full(3, h); xp.full_like(a, h); xp.copyto(a, h); xp.copyto(a, 1, where=h); xp.add(a, a, h);
    xp.sum(xp.eye(3), 0, out=h); xp.add.at(h, [0], 1); xp.random.shuffle(h); a[:] = h; a[...] = h;
    a.real = h; a.fill(h); xp.add.reduceat(h, [0]); xp.average([a, h]); xp.tril((h, a))
"""


@pytest.mark.parametrize("statement", [statement.strip() for statement in FORGOTTEN.split(";")])
def test_a_forgotten_upload_is_refused(cp, statement):
    ours = cp.__name__ == "devarray.cupy"
    remedy = r"upload it with cp\.asarray|assign a device array" if ours else None
    for host in (np.ones(3), [1.0, 1.0, 1.0]):
        with pytest.raises((TypeError, ValueError) if ours else Exception, match=remedy):
            exec(statement, {"xp": cp, "np": np, "a": cp.ones(3), "h": host})


TAKEN_FROM_THE_HOST = """
    xp.hstack([a, h]); xp.vstack((a, h)); xp.dstack([h, a]); xp.average([h, h]);
    xp.append(a, h); xp.einsum("i,i", a, h); xp.allclose(a, h); xp.diff(h);
    xp.average(a, weights=h); xp.tile(h, 2); xp.atleast_2d(h); xp.zeros_like(h); xp.add.outer(a, h);
    xp.take(a, i); a[i]; a.compress(h > 1); xp.extract(h > 1, a); xp.pad(a, [1, 2]);
    xp.delete(a, i); xp.tensordot(a, a, ([0], [0])); a < h[0, ...]; h[0] < a; h[0] * a;
    xp.repeat(a, [1, 0, 2]); xp.sum(axis=(0,), a=a); xp.full_like(a, h[:1]); xp.ones_like(h[0]);
    xp.full(2, h[:1]); (a.__setitem__(i, h[:2]), a)[1]; (a.__setitem__(..., h[0, ...]), a)[1]
"""


@pytest.mark.parametrize("expression", [part.strip() for part in TAKEN_FROM_THE_HOST.split(";")])
def test_what_cupy_uploads_may_be_on_the_host(cp, expression):
    names = {"h": np.arange(1.0, 4), "i": np.array([2, 0])}
    result = eval(expression, {"xp": cp, "a": cp.ones(3), **names})
    assert type(result) is cp.ndarray
    same(result.get(), np.asarray(eval(expression, {"xp": np, "a": np.ones(3), **names})))


def test_functions_that_only_call_a_method_leave_host_arrays_on_the_host(cp):
    same(cp.transpose(HOST), HOST.T)
    same(cp.sum(HOST, 0), HOST.sum(0))
    same(cp.dot(HOST, HOST.T), HOST @ HOST.T)


@pytest.mark.parametrize(
    "expression",
    [
        "a + np.array(1)", "xp.add(a, 1, where=a > 0)", "np.insert(a, 0, 1)", "np.spacing(a)",
        "a.take(a, mode='clip')", "a.astype('f', casting='unsafe')", "range(a[0])", "a.flat[a]",
        "xp.zeros_like([1])", "xp.sum([1])", "xp.random.default_rng().beta(np.ones(2), 1)",
        "xp.dot(a, b=a.get())", "xp.cumsum(a=a.get())", "xp.repeat(a, a.get())",
        "a.repeat(repeats=a.get())",
    ],
)  # fmt: skip
def test_what_only_numpy_takes_is_refused(cp, expression):
    with pytest.raises((TypeError, IndexError, AttributeError)):
        eval(expression, {"xp": cp, "np": np, "a": cp.arange(3)})


def test_few_ufuncs_reduce_or_scatter(cp):
    array = cp.arange(1, 4, dtype="i4")
    for missing in (cp.maximum.reduce, np.logical_or.reduce, cp.subtract.accumulate):
        with pytest.raises(NotImplementedError, match="is not supported"):
            missing(array)
    with pytest.raises(NotImplementedError, match="multiply.at` is not supported"):
        cp.multiply.at(array, [0], 2)
    cp.maximum.at(array, [0], 2)
    assert cp.multiply.accumulate(array).tolist() == [2, 4, 12]


def test_half_floats_add_up_in_float32(cp):
    ones = cp.ones((4096, 2), "e")
    out = cp.empty(2, "e")
    totals = ones.sum(axis=0), cp.nansum(ones, 0), cp.add.reduce(ones), ones.sum(0, None, out)
    for total in (*totals, out, ones.astype("f4").sum(0, "e"), cp.einsum("ij->j", ones)):
        same(total.get(), np.full(2, 4096, "e"))
    same(ones.astype("f4").sum(0, dtype="<f2").get(), np.full(2, 4096, "e"))
    assert ones.sum(0, dtype="e", out=cp.empty(2, "f4")).tolist() == [4096] * 2
    same(cp.nanmean(ones, 0).get(), np.ones(2, "e"))
    same(cp.linalg.norm(ones, axis=0).get(), np.full(2, 64, "e"))
    same(cp.asarray([[256] * 2, [256] * 2, [2**-8] * 2], "e").prod(0).get(), np.full(2, 256, "e"))


CASTS = """
    b[...] = a.astype(b.dtype); b[...] = xp.array([a], b.dtype)[0]; b[...] = a; b[[0, 1, 2, 3]] = a;
    b.flat[:] = a; xp.copyto(b, a, "unsafe"); xp.copyto(b, a, "unsafe", xp.ones(4, bool));
    xp.multiply(a, 1, out=b, casting="unsafe"); b[...] = xp.full(4, a, b.dtype);
    b[...] = xp.concatenate([a], dtype=b.dtype, casting="unsafe");
    b[...] = xp.multiply(a, a.dtype.type(1), dtype=b.dtype, casting="unsafe");
    b[...] = a[:, None].sum(1, dtype=b.dtype); xp.put_along_axis(b, xp.arange(4), a, 0)
"""


@pytest.mark.parametrize("statement", [statement.strip() for statement in CASTS.split(";")])
def test_floats_saturate_as_integers(cp, statement):
    top = 2**31
    for source, target, expected in [
        ("f4", "i4", [0, top - 1, -top, -2]),
        ("f4", "u4", [0, 2 * top - 1, 0, 0]),
        ("f8", "i4", [-top, top - 1, -top, -2]),
        ("f4", "i8", [-(2**63), 2**63 - 1, -(2**63), -2]),
    ]:
        a, b = cp.asarray([np.nan, 1e30, -np.inf, -2.5], source), cp.ones(4, target)
        exec(statement, {"xp": cp, "a": a, "b": b})
        assert b.tolist() == expected
    assert cp.full(1, 1e30, "i4").tolist() == [top - 1]
    square = cp.ones((2, 2), "i4")
    cp.fill_diagonal(square, cp.asarray([np.nan, 1e30], "f4"))
    assert square.tolist() == [[0, 1], [1, top - 1]]


def test_negative_powers_and_floor_division(cp):
    bases = cp.asarray([2, 1, -1, 0, -3], "i2")
    same((bases**-1).get(), np.array([0, 1, -1, 0, 0], "i2"))
    assert cp.power(bases, cp.asarray([3, -2, -2, -2, -2])).tolist() == [8, 1, 1, 0, 0]
    assert (2**bases).tolist() == [4, 2, 0, 1, 0]
    same(cp.reciprocal(bases.astype("i8")).get(), np.array([0, 1, -1, 0, 0], "i8"))
    bases **= -3
    assert bases.tolist() == [0, 1, -1, 0, 0]
    one = cp.ones(1)
    assert (one // 0.1).tolist() == divmod(one, 0.1)[0].tolist() == [10]
    assert abs(float((one % 0.1)[0])) < 1e-15


@pytest.mark.parametrize("dtype", ["g", "G", "S3", "M8[s]", "O"])
def test_types_that_no_gpu_has_are_refused(cp, dtype):
    if np.dtype(dtype) in ("d", "D"):
        pytest.skip("longdouble is double here")
    for make in (cp.empty, cp.zeros, cp.ones, cp.ndarray):
        with pytest.raises(ValueError, match="Unsupported dtype"):
            make(2, dtype)
    with pytest.raises(ValueError, match="Unsupported dtype"):
        cp.asarray(np.zeros(2, dtype))
    with pytest.raises(ValueError, match="Unsupported dtype"):
        cp.zeros(2).astype(dtype)
    if dtype == "O":
        with pytest.raises(ValueError, match="Unsupported dtype"):
            cp.array(np.zeros(2, dtype))


@pytest.mark.filterwarnings("ignore:.*[Dd][Ll][Pp]ack")
def test_older_spellings(cp):
    assert (cp.float_, cp.complex_) == (np.float64, np.complex128)
    assert cp.ComplexWarning is np.exceptions.ComplexWarning
    array = cp.arange(3)
    assert cp.fromDlpack(array.toDlpack()).data.ptr == array.data.ptr
    with pytest.raises(cp.AxisError):
        array.sum(1)


def test_argmax_takes_a_dtype(cp):
    array, out = cp.asarray(HOST), cp.empty(4, "i8")
    for found in (array.argmax(0, dtype="i4"), cp.argmax(array, 0, "i4")):
        same(found.get(), HOST.argmax(0).astype("i4"))
    assert array.argmin(0, out) is out
    same(out.get(), HOST.argmin(0))


def test_errors_keep_the_well_known_words(cp):
    array = cp.arange(4)
    with pytest.raises(IndexError, match="too many indices for array"):
        array[[0], 0]
    with pytest.raises(ValueError, match="[Nn]egative dimensions are not allowed"):
        cp.empty(-1)
    with pytest.raises(ValueError, match="order not understood"):
        array.copy("X")
    with pytest.raises(ValueError, match="could not( be)? broadcast"):
        array[:] = array[:3]
    with pytest.raises(TypeError, match="Implicit conversion to a NumPy array is not allowed"):
        np.asarray(array)


def test_python_values(cp):
    array = cp.asarray([[2.5, 0]])
    assert (int(array[0, 0]), float(array.max()), array[0, 0].item()) == (2, 2.5, 2.5)
    assert (bool(array[0, 1]), complex(array[0, 0]), f"{array[0, 0]:.2f}") == (False, 2.5, "2.50")
    assert (repr(array), str(array)) == (repr(array.get()), str(array.get()))
    assert (len(array), array.nbytes, array.device.id, cp.ndim(array)) == (1, 16, 0, 2)
    assert cp.result_type(array, cp.float32) == cp.float64
    assert cp.shares_memory(array, array.T)
    assert not cp.may_share_memory(array, array.copy())
    assert cp.any(array)
    assert (cp.get_array_module(array), cp.get_array_module(HOST)) == (cp, np)
    with pytest.raises(ValueError, match="truth value"):
        bool(array)


def test_orders(cp):
    array = cp.asarray(np.asfortranarray(HOST))
    for kept in (
        array,
        cp.empty_like(array),
        array.astype("f8"),
        cp.copy(array),
        array.get(order="A"),
    ):
        assert kept.flags.f_contiguous
    for changed in (array.copy(), array.get(), cp.asnumpy(array), cp.ascontiguousarray(array)):
        assert changed.flags.c_contiguous
    assert cp.zeros_like(cp.zeros((2, 3, 4)).transpose(1, 0, 2)).strides == (32, 96, 8)
    assert cp.empty_like(array, shape=(2, 3, 4), order="A").flags.f_contiguous
    assert cp.empty_like(array, shape=(2, 3, 4), order="K").flags.c_contiguous
    assert cp.roll(array, 1, 0).flags.f_contiguous
    array = cp.arange(6)
    array.shape = (2, 3)
    assert array.strides == (24, 8)


def test_transfers(cp, tmp_path):
    array, out = cp.ndarray((3, 4), "f4"), np.empty_like(HOST)
    array.set(HOST)
    assert array.get(out=out) is out
    array.tofile(tmp_path / "raw")
    twins = [cp.fromfile(tmp_path / "raw", "f4").reshape(3, 4), out, copy.deepcopy(array)]
    for twin in [*twins, pickle.loads(pickle.dumps(array))]:
        same(cp.asnumpy(twin), HOST)
    with pytest.raises(TypeError):
        array.set(HOST.astype("f8"))


@pytest.mark.filterwarnings("ignore:.*[Dd][Ll][Pp]ack")
def test_foreign_arrays_are_shared(cp):
    array = cp.zeros(3)
    foreign = Interface(array.__cuda_array_interface__, array)
    for borrowed in (cp.asarray(foreign), cp.from_dlpack(array), cp.from_dlpack(array.toDlpack())):
        borrowed += 1
    cp.array(foreign).fill(0)
    assert (array + foreign).tolist() == [6] * 3


def test_testing_is_lenient(cp):
    cp.testing.assert_array_equal(cp.ones(3, "i4"), np.ones(3))
    cp.testing.assert_array_equal(cp.ones(3), 1)
    cp.testing.assert_allclose([1, np.nan], desired=cp.asarray([1.05, np.nan]), rtol=0.1)
    cp.testing.assert_array_less(cp.zeros(2), cp.ones(2))
    for wrong in (cp.zeros(3), cp.ones(2)):
        with pytest.raises(AssertionError):
            cp.testing.assert_array_equal(cp.ones(3), wrong)


def test_shaped_arrays(cp):
    counts, state = np.arange(1, 7).reshape(2, 3), np.random.RandomState(0)
    first, second = state.rand(2, 3), state.rand(2, 3)
    bits = np.random.RandomState(4).randint(2, size=(2, 3))
    for name, options, expected in [
        ("shaped_arange", {}, counts.astype("f4")),
        ("shaped_arange", {"dtype": bool, "order": "F"}, np.asfortranarray(counts % 2 == 0)),
        ("shaped_reverse_arange", {"dtype": "c16"}, (7 - counts) * (1 + 1j)),
        ("shaped_random", {}, (10 * first).astype("f4")),
        ("shaped_random", {"dtype": "c16", "scale": 3}, 3 * (first + 1j * second)),
        ("shaped_random", {"dtype": bool, "seed": 4}, bits == 1),
    ]:
        made = getattr(cp.testing, name)((2, 3), **options)
        assert (type(made), made.strides) == (cp.ndarray, expected.strides)
        same(made.get(), expected)
        same(getattr(cp.testing, name)((2, 3), np, **options), expected)


def test_random(cp):
    def draws():
        cp.random.seed(3)
        rng = cp.random.default_rng(3)
        return [
            cp.random.rand(2, 3, dtype=cp.float32), cp.random.random((2, 3), cp.float32),
            cp.random.normal(1, 2, (2, 3), dtype="f4"), rng.random((2, 3), dtype=cp.float32),
            cp.random.randint(5, size=(2, 3), dtype="i2"), rng.integers(5, size=(2, 3), dtype="i4"),
            cp.random.RandomState(1).uniform(size=(2, 3)),
        ]  # fmt: skip

    assert [draw.dtype for draw in draws()] == [np.dtype(code) for code in "ffffhid"]
    for first, second in zip(draws(), draws(), strict=True):
        assert first.shape == (2, 3)
        same(first.get(), second.get())
    array = cp.arange(100)
    cp.random.shuffle(array)
    assert array.tolist() != sorted(array.tolist()) == list(range(100))


def test_generators_are_cupys_types(cp):
    assert type(cp.random.default_rng(1).bit_generator) is cp.random.XORWOW
    for kind in (cp.random.XORWOW, cp.random.MRG32k3a, cp.random.Philox4x3210):
        bits = kind(1)
        assert isinstance(bits, cp.random.BitGenerator)
        assert not isinstance(bits, np.random.BitGenerator)
        assert cp.random.default_rng(bits).bit_generator is bits
        (seed,) = bits._seed_seq.spawn(1)  # as Dask does for each chunk
        first, second = (cp.random.Generator(kind(seed)).random(3) for _ in range(2))
        same(first.get(), second.get())


def test_profile_marks_can_be_made(cp):
    nvtx = cp.cuda.nvtx
    nvtx.RangePush("outer"), nvtx.RangePushC("inner", 0xFF00FF00), nvtx.Mark("here", id_color=1)
    nvtx.RangePop(), nvtx.RangePop()


def test_the_current_stream_is_per_thread(cp):
    stream, array = cp.cuda.Stream(non_blocking=True), cp.zeros(1)
    with stream, ThreadPoolExecutor(1) as pool:
        assert array.__cuda_array_interface__["stream"] == stream.ptr
        assert pool.submit(cp.cuda.get_current_stream).result().ptr == 0
        with cp.cuda.Stream.null:
            assert cp.cuda.get_current_stream().ptr == 0
        assert cp.cuda.get_current_stream() == stream
    assert array.__cuda_array_interface__["stream"] == 1
    assert stream.is_non_blocking


@pytest.mark.filterwarnings("ignore:.*ExternalStream")
def test_streams_and_events(cp, cuda_stream):
    array, start, end = cp.zeros(4, "u1"), cp.cuda.Event(), cp.cuda.Event()
    cp.cuda.runtime.deviceSynchronize()
    other = cp.cuda.Stream(non_blocking=True)
    with cp.cuda.ExternalStream(int(cuda_stream.handle)) as stream:
        start.record()
        cp.cuda.runtime.memsetAsync(array.data.ptr, 1, 4, stream.ptr)
        other.wait_event(stream.record(end))
    assert array.get(stream=other).tolist() == [1] * 4
    end.synchronize(), other.synchronize()
    assert (end.done, other.done) == (True, True)
    assert cp.cuda.get_elapsed_time(start, end) >= 0
    assert cp.cuda.Stream.from_external(cuda_stream).ptr == stream.ptr
    marks = other.record(), other.record()
    other.synchronize()
    assert cp.cuda.get_elapsed_time(*marks) >= 0


def test_stream_priorities_are_clamped(cp):
    low, usual, high = (cp.cuda.Stream(priority=p).priority for p in (99, None, -99))
    assert -99 < high < usual == low == 0


def test_host_functions_run_in_stream_order(cp):
    stream, array, seen = cp.cuda.Stream(), cp.zeros(1, "u1"), []
    host = np.frombuffer(cp.cuda.alloc_pinned_memory(1), "u1", 1)
    for value in (1, 2):
        array.data.memset_async(value, 1, stream)
        array.data.copy_to_host_async(host.ctypes.data, 1, stream)
        stream.launch_host_func(lambda name: seen.append((name, host[0])), f"call {value}")
    stream.synchronize()
    assert seen == [("call 1", 1), ("call 2", 2)]


def test_a_graph_runs_when_it_is_launched(cp):
    stream, output, calls = cp.cuda.Stream(non_blocking=True), cp.zeros(4, "u1"), []
    source = cp.arange(4, dtype="u1")
    cp.cuda.Device().synchronize()
    with stream:
        stream.begin_capture()
        assert stream.is_capturing()
        output.data.copy_from_async(source.data, 4)
        stream.launch_host_func(calls.append, 1)
        graph = stream.end_capture()
    assert (stream.is_capturing(), output.tolist(), calls) == (False, [0] * 4, [])
    graph.launch(stream), graph.launch(stream)
    stream.synchronize()
    assert (output.tolist(), calls) == ([0, 1, 2, 3], [1, 1])
    with pytest.raises(RuntimeError, match="cannot capture on the default"):
        cp.cuda.Stream.null.begin_capture()


def test_a_capture_that_another_library_began_records_fills(cp, cuda_stream):
    output = cp.zeros(4, "u1")
    with cp.cuda.Stream.from_external(cuda_stream):
        relaxed = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        ok(cu.cuStreamBeginCapture(cuda_stream.handle, relaxed))
        counters = cp.zeros(1 << 20, "u1")[:4]  # too large to share an allocation
        output.data.copy_from_async(counters.data, 4)
        counters.data.memset_async(9, 4)
        graph = ok(cu.cuStreamEndCapture(cuda_stream.handle))
        launchable = ok(cu.cuGraphInstantiate(graph, 0))
        for _ in range(2):
            cp.get_default_memory_pool().free_all_blocks()
            ok(cu.cuGraphLaunch(launchable, cuda_stream.handle))
            assert (output.tolist(), counters.tolist()) == ([0] * 4, [9] * 4)
    ok(cu.cuGraphExecDestroy(launchable)), ok(cu.cuGraphDestroy(graph))


def test_a_read_on_a_blocking_stream_follows_the_default_stream(cp):
    array, stream = cp.zeros(4, "u1"), cp.cuda.Stream()
    array.data.memset_async(7, 4, cp.cuda.Stream.null)
    with stream:
        assert array.tolist() == [7] * 4


def test_dlpack_takes_stream_0_with_a_warning(cp):
    array = cp.arange(3)
    with pytest.warns(UserWarning, match="Stream 0"):
        capsule = array.__dlpack__(stream=0)
    assert DeviceArray.from_dlpack(capsule).data_ptr() == array.data.ptr


def test_the_default_stream_can_be_per_thread(cp):
    source = f"""
        import {cp.__name__} as cp
        print(cp.cuda.get_current_stream().ptr, cp.zeros(1).__cuda_array_interface__["stream"])
    """
    assert run_python(source, CUPY_CUDA_PER_THREAD_DEFAULT_STREAM="1").split() == ["2", "2"]
    assert run_python(source, CUDA_PYTHON_CUDA_PER_THREAD_DEFAULT_STREAM="1").split() == ["0", "1"]


@pytest.mark.needs_gpu(devices=2)
def test_the_current_device_is_per_thread(cp):
    array = cp.arange(3)
    with cp.cuda.Device(1) as device, ThreadPoolExecutor(1) as pool:
        moved = cp.asarray(array)
        assert pool.submit(cp.cuda.runtime.getDevice).result() == 0
        assert moved.device == device == cp.zeros(1).device
    assert (cp.cuda.Device().id, moved.tolist()) == (0, [0, 1, 2])
    assert cp.cuda.runtime.getDeviceCount() >= 2
    assert sorted([device, cp.cuda.Device(0)])[1] == device != 1


@pytest.mark.needs_gpu(devices=2)
def test_memory_knows_its_device(cp):
    with cp.cuda.Device(1):
        array = cp.arange(3)
    unowned = cp.cuda.UnownedMemory(array.data.ptr, array.nbytes, array)
    wrapped = cp.ndarray(3, array.dtype, cp.cuda.MemoryPointer(unowned, 0))
    assert unowned.device_id == wrapped.device.id == cp.flip(array).device.id == 1


@pytest.mark.parametrize("size", [8, 1 << 20])
def test_arrays_have_ipc_handles(cp, size):
    for array in (cp.zeros(size), cp.asarray(np.ones(size)).copy(), cp.ones(size) + 1):
        ok(cu.cuIpcGetMemHandle(array.data.ptr))


@pytest.mark.needs_gpu(devices=2)
@pytest.mark.parametrize("checks", ["on", "strict", "strict-start"])
def test_peer_access_covers_arrays(cp, checks):
    if not cp.cuda.runtime.deviceCanAccessPeer(0, 1):
        pytest.skip("these devices are not peers")
    run_python(
        f"""
        import {cp.__name__} as cp
        runtime = cp.cuda.runtime
        with cp.cuda.Device(1):
            array = cp.zeros(4, "u1")
            runtime.deviceSynchronize()
        runtime.deviceEnablePeerAccess(1)
        assert runtime.getDevice() == 0
        runtime.memsetAsync(array.data.ptr, 7, 4, cp.cuda.get_current_stream().ptr)
        runtime.deviceSynchronize()
        assert array.tolist() == [7] * 4
        with pytest.raises(runtime.CUDARuntimeError, match="cudaErrorPeerAccessAlreadyEnabled"):
            runtime.deviceEnablePeerAccess(1)
    """,
        DEVARRAY_CHECKS=checks,
    )


def test_a_broken_capture_ends_with_an_error(cp):
    stream = cp.cuda.Stream(non_blocking=True)
    stream.begin_capture()
    cu.cuStreamSynchronize(stream.ptr)
    with pytest.raises(cp.cuda.runtime.CUDARuntimeError, match="StreamCaptureInvalidated"):
        stream.end_capture()
    assert not stream.is_capturing()


def test_pointer_attributes(cp):
    runtime, array, pinned = cp.cuda.runtime, cp.zeros(2), cp.cuda.alloc_pinned_memory(8)
    with cp.cuda.using_allocator(cp.cuda.malloc_managed):
        managed = cp.arange(3)
    addresses = HOST.ctypes.data, pinned.ptr, array.data.ptr, managed.data.ptr
    assert [runtime.pointerGetAttributes(address).type for address in addresses] == [0, 1, 2, 3]
    found = runtime.pointerGetAttributes(array.data.ptr)
    assert (found.device, found.devicePointer, found.hostPointer) == (0, array.data.ptr, 0)
    assert (managed.tolist(), managed.__dlpack_device__()[0]) == ([0, 1, 2], 13)


def test_a_pools_limit(cp):
    for pool in (cp.get_default_memory_pool(), cp.cuda.MemoryPool()):
        pool.free_all_blocks()
        pool.set_limit(limit := pool.total_bytes() + (3 << 20))
        try:
            with cp.cuda.using_allocator(pool.malloc):
                kept = cp.empty(2 << 20, "u1")
                for allocate in (lambda size: cp.zeros(size, "u1"), cp.cuda.alloc):
                    with pytest.raises(cp.cuda.memory.OutOfMemoryError, match="limit set to"):
                        allocate(2 << 20)
                del kept
                assert (cp.empty(2 << 20, "u1").size, pool.get_limit()) == (2 << 20, limit)
        finally:
            pool.set_limit(0)
    with pytest.raises(ValueError, match="out of range"):
        pool.set_limit(fraction=2)


def test_a_pinned_allocator_is_used(cp):
    default, sizes = cp.get_default_pinned_memory_pool(), []
    cp.cuda.set_pinned_memory_allocator(lambda size: sizes.append(size) or default.malloc(size))
    try:
        assert cp.cuda.alloc_pinned_memory(40).ptr
    finally:
        cp.cuda.set_pinned_memory_allocator(default.malloc)
    assert sizes == [40]


def test_raw_memory(cp):
    pointer = cp.cuda.MemoryPointer(cp.cuda.Memory(64), 0)
    cp.cuda.runtime.memcpy(pointer.ptr, HOST.ctypes.data, 48, cp.cuda.runtime.memcpyHostToDevice)
    unowned = cp.cuda.UnownedMemory(pointer.ptr, 64, pointer)
    array = cp.ndarray(4, "f4", cp.cuda.MemoryPointer(unowned, 8) + 8)
    same(array.get(), HOST[1])
    assert array[1:].data.ptr == array.data.ptr + 4 == pointer.ptr + 20
    first = ctypes.c_float()
    array.data.copy_to_host(ctypes.addressof(first), 4)
    assert first.value == HOST[1, 0]


def test_allocators_and_pools(cp):
    pool, given = cp.get_default_memory_pool(), []
    before, array = pool.used_bytes(), cp.empty(1000, "u1")
    assert pool.used_bytes() == before + 1024
    del array
    assert pool.used_bytes() == before
    pool.free_all_blocks(), cp.get_default_pinned_memory_pool().free_all_blocks()

    def allocator(size):
        given.append(cp.cuda.malloc_async(size))
        return given[-1]

    with cp.cuda.using_allocator(allocator):
        array = cp.full(5, 2)
    assert 0 <= array.data.ptr - given[0].ptr < given[0].mem.size
    assert (array.tolist(), len(given)) == ([2] * 5, 1)
    with pytest.raises(cp.cuda.memory.OutOfMemoryError):
        cp.empty(2**50, "u1")


def test_computed_results_are_in_c_order(cp):
    array = cp.asarray(HOST)
    for result in (array[:, [0, 2]], cp.argwhere(array > 5), array.T + 1, cp.sort(array.T)):
        assert result.flags.c_contiguous
    owned = cp.require(array[:, :2], None, "O")
    assert not cp.may_share_memory(owned, array)


def test_arrays_as_values(cp, tmp_path):
    array = cp.arange(6, dtype="i4")
    assert bytes(array) == array.get().tobytes()
    for function in (cp.sum, cp.transpose, cp.ravel):
        assert type(pickle.loads(pickle.dumps(function))(array)) is cp.ndarray
    assert cp.broadcast(array, array[:, None]).shape == (6, 6)
    cp.savez(tmp_path / "saved", x=array)
    with cp.load(tmp_path / "saved.npz") as saved:
        assert type(saved["x"]) is type(pickle.loads(array.dumps())) is cp.ndarray


@pytest.mark.parametrize("index", [[1, 4, 7], [8, 6, 4, 2], [3, 4, 5], [0, 2, 5]])
def test_index_writes_with_and_without_even_spacing(cp, index):
    host = sample((10, 3), "i2")
    array = cp.asarray(host)
    for target in (host, array):
        target[::-1][index, 1] = 7
        target[:, 2][index] = target[: len(index), 0]
    same(array.get(), host)


def test_shared_memory_is_found_as_numpy_finds_it(cp):
    keys = np.s_[::2], np.s_[1::2], np.s_[:2], np.s_[:1:-1], np.s_[:, 1], np.s_[1, 2, ...]
    array = cp.asarray(HOST)
    for first, second in itertools.product(keys, repeat=2):
        for name in ("shares_memory", "may_share_memory"):
            expected = getattr(np, name)(HOST[first], HOST[second])
            assert bool(getattr(cp, name)(array[first], array[second])) == expected
    assert not cp.may_share_memory(cp.empty(0), cp.empty(0))


def test_threads_may_write_different_elements(cp):
    array = cp.zeros(200, "i4")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda i: array.__setitem__([i] if i % 4 else i, 1), range(200)))
    assert int(array.sum()) == 200


PARTIAL_WRITES = """
    a[[3]] = 7; a[mask] = 7; a.flat[3] = 7; xp.put(a, 3, 7); xp.add.at(a, [3], 7);
    xp.copyto(a, 7, where=mask); xp.place(a, mask, [7]); xp.putmask(a, mask, 7)
"""
PARTIAL_WRITES = [statement.strip() for statement in PARTIAL_WRITES.split(";")]


def test_no_update_is_lost_beside_an_index_write(cp):
    array, done = cp.zeros(4, "i4"), threading.Event()
    names = {"xp": cp, "a": array, "mask": cp.arange(4) == 3}

    def write():
        while not done.is_set():
            for statement in PARTIAL_WRITES:
                exec(statement, names)

    def count(view):
        for _ in range(100):
            view += 1

    with ThreadPoolExecutor(3) as pool:
        writer = pool.submit(write)
        try:
            list(pool.map(count, [array[1:2], array[:2]]))
        finally:
            done.set()
    writer.result()
    assert array[:3].tolist() == [100, 200, 0]


def test_random_fills_out(cp):
    rng, out = cp.random.default_rng(0), cp.zeros((2, 4))
    rng.standard_gamma(2.0, out=out[0])
    rng.random(4, cp.float64, out[1])
    assert len(set(out.get().flat) - {0}) == 8


def test_a_pool_counts_its_own_memory(cp):
    pool, other = cp.cuda.MemoryPool(), cp.zeros(100)
    with cp.cuda.using_allocator(pool.malloc):
        assert pool.used_bytes() == 0
        array = cp.zeros_like(other)
    assert 800 <= pool.used_bytes() < 2500
    assert cp.ndarray(2, "f8", array.data).data.mem is array.data.mem
    del array
    assert pool.used_bytes() == 0


def test_pinned_memory_and_queued_copies(cp):
    host, array = np.frombuffer(cp.cuda.alloc_pinned_memory(4), "u1", 4), cp.zeros(4, "u1")
    array.data.memset_async(3, 4)
    array.data.copy_to_host_async(host.ctypes.data, 4)
    cp.cuda.get_current_stream().synchronize()
    assert host.tolist() == [3] * 4


def test_runtime_and_device_queries(cp, cuda_device):
    runtime, device = cp.cuda.runtime, cp.cuda.Device()
    major, minor = cuda_device.compute_capability
    properties = runtime.getDeviceProperties(device.id)
    assert (properties["major"], device.compute_capability) == (major, f"{major}{minor}")
    assert 0 < device.mem_info[0] <= runtime.memGetInfo()[1] == properties["totalGlobalMem"]
    assert runtime.driverGetVersion() // 1000 >= runtime.runtimeGetVersion() // 1000 >= 12
    assert device.attributes["WarpSize"] == properties["warpSize"] == 32
    assert runtime.deviceGetAttribute(runtime.cudaDevAttrWarpSize, 0) == 32
    assert runtime.deviceGetAttribute(75, 0) == major  # CuPy has no name for this one
    with pytest.raises(runtime.CUDARuntimeError, match="cudaErrorInvalidDevice") as error:
        runtime.setDevice(99)
    assert error.value.status == 101
    address, host = runtime.malloc(4), np.zeros(4, "u1")
    runtime.memsetAsync(address, 7, 4, 0)
    device.synchronize()
    runtime.memcpy(host.ctypes.data, address, 4, runtime.memcpyDeviceToHost)
    runtime.free(address)
    assert host.tolist() == [7] * 4


def test_what_cannot_be_done_in_place_raises(cp):
    array = cp.asarray(HOST)
    with pytest.raises(ValueError, match="avoid copy"):
        cp.asarray(array, "f8", copy=False)
    with pytest.raises(AttributeError):
        array.T.shape = (12,)
    with pytest.raises(TypeError):
        array.imag = 1
    with pytest.raises(AssertionError):
        cp.testing.assert_array_list_equal([array, array], [HOST, HOST + 1])
    same(array.get(), HOST)
