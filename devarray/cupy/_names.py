"""The names that CuPy shares with NumPy, and which arguments of each must be on the device."""

# ruff: noqa: SIM905
from typing import Any

import numpy as np

from devarray import DeviceArray

__tracebackhide__ = True
AS_THEY_ARE = """
    bool bool_ broadcast_shapes byte cdouble complex128 complex64 complexfloating csingle double
    dtype e euler_gamma finfo float16 float32 float64 floating generic get_printoptions half iinfo
    index_exp inexact inf int16 int32 int64 int8 int_ intc integer intp isdtype isscalar issubdtype
    iterable long longlong mintypecode nan ndindex newaxis number pi printoptions promote_types s_
    set_printoptions short show_config signedinteger single typename ubyte uint uint16 uint32 uint64
    uint8 uintc uintp ulong ulonglong unsignedinteger ushort
""".split()
# CuPy has NumPy's elementwise ufuncs but for two, and matmul.
UFUNCS = {
    name for name, value in vars(np).items() if isinstance(value, np.ufunc) and not value.signature
} - {"isnat", "spacing"} | {"matmul"}
# The ufuncs that have each method, where not all do.
UFUNCS_WITH = {
    "accumulate": ["add", "multiply"],
    "at": ["add", "bitwise_and", "bitwise_or", "bitwise_xor", "maximum", "minimum", "subtract"],
    "reduce": ["add", "multiply"],
    "reduceat": ["add"],
}

# A function's operands are the arguments that CuPy hands to a kernel as they come. It uploads the
# others, or reads them on the host.
EVERY = np.s_[:]
_BY_OPERANDS = [
    (np.s_[:0], """
        allclose append arange around array2string array_repr array_str asarray_chkfinite atleast_1d
        atleast_2d atleast_3d average bartlett base_repr binary_repr blackman broadcast
        broadcast_arrays can_cast common_type copyto corrcoef cov cross diag diag_indices diagflat
        diff dstack einsum empty_like eye format_float_positional format_float_scientific frombuffer
        fromfile fromfunction fromiter fromstring full_like genfromtxt gradient hamming hanning
        hstack identity imag indices intersect1d isclose iscomplex iscomplexobj isreal isrealobj ix_
        kaiser linspace load loadtxt logspace mask_indices min_scalar_type ndim ones_like piecewise
        real resize result_type round row_stack save savetxt savez savez_compressed setdiff1d
        setxor1d shape tile tri tril tril_indices tril_indices_from triu triu_indices
        triu_indices_from unique unique_all unique_counts unique_inverse unique_values unwrap vander
        vstack zeros_like fft.fftfreq fft.fftshift fft.ifftshift fft.rfftfreq linalg.cond
        linalg.cross linalg.matrix_rank
    """),
    (np.s_[:1], """
        all amax* amin* angle any argmax argmin argpartition* argsort* argwhere array_split
        ascontiguousarray asfortranarray astype broadcast_to column_stack concat concatenate copy*
        count_nonzero cumprod cumsum cumulative_prod cumulative_sum delete diag_indices_from
        diagonal* dsplit expand_dims fill_diagonal* flatnonzero flip* fliplr* flipud* histogram
        histogramdd hsplit i0 isfortran* lexsort matrix_transpose* max* mean* median min* moveaxis
        nan_to_num nanargmax nanargmin nancumprod nancumsum nanmax nanmean nanmedian nanmin nanprod
        nanstd nansum nanvar nonzero packbits pad partition* percentile permute_dims* place* poly
        polyval prod* ptp put* put_along_axis* quantile ravel* ravel_multi_index real_if_close*
        reshape* roll rollaxis roots rot90* sinc size sort* sort_complex* split squeeze* stack std*
        sum* swapaxes* take* take_along_axis* trace* transpose* trim_zeros unpackbits unravel_index*
        var* vsplit fft.fft fft.fft2 fft.fftn fft.hfft fft.ifft fft.ifft2 fft.ifftn fft.ihfft
        fft.irfft fft.irfft2 fft.irfftn fft.rfft fft.rfft2 fft.rfftn linalg.cholesky linalg.det
        linalg.eig linalg.eigh linalg.eigvals linalg.eigvalsh linalg.inv linalg.matrix_power
        linalg.matrix_transpose* linalg.norm* linalg.pinv linalg.qr linalg.slogdet linalg.svd
        linalg.tensorinv
    """),
    (np.s_[:2], """
        array_equal* array_equiv* choose* convolve correlate digitize dot* fix histogram2d in1d
        inner isin isneginf isposinf kron may_share_memory outer polyadd polymul polysub
        searchsorted select shares_memory tensordot trapezoid trapz union1d vdot linalg.lstsq
        linalg.matmul linalg.solve linalg.tensorsolve
    """),
    (np.s_[1:2], "apply_over_axes* compress* extract"),
    (np.s_[2:3], "apply_along_axis"),
    (EVERY, "bincount clip* ediff1d interp meshgrid polyfit putmask repeat* where"),
]  # fmt: skip
_MARKED = {name: operands for operands, names in _BY_OPERANDS for name in names.split()}
OPERANDS = {name.rstrip("*"): operands for name, operands in _MARKED.items()}
# The starred ones only call their operands' methods, so with no device array they are NumPy's.
ALSO_ON_HOST = {name.rstrip("*") for name in _MARKED if name.endswith("*")}


def check_call(name: str, operands: slice, args: tuple, kwargs: dict[str, Any]) -> None:
    """Refuse a host operand, a host `out=`, and `where=`."""
    if "where" in kwargs and name != "copyto":
        raise TypeError(f"{name} takes no where=, as in CuPy; use cp.where() or index with a mask")
    # A list that is passed by name, or as repeats, may be an option. An array never is.
    plain = args[:1] if name == "repeat" else args
    later = [x for x in (*args[len(plain) :], *kwargs.values()) if getattr(x, "ndim", 0)]
    # CuPy makes one array of a list that starts a call, but for hstack and its kin.
    rows = args[0] if args and type(args[0]) in (list, tuple) and "stack" not in name else ()
    mixed = [rows] if any(isinstance(row, DeviceArray) and row.ndim for row in rows) else []
    require_on_device(name, [*[*plain, *later][operands], *mixed, kwargs.get("out")])


def require_on_device(name: str, operands: list | tuple | range) -> None:
    """Refuse a NumPy array or a sequence of numbers, alone or in a sequence."""
    for operand in operands:
        parts = operand if isinstance(operand, list | tuple | range) else ()
        if isinstance(operand, np.ndarray) or any(map(np.isscalar, parts)):
            raise TypeError(
                f"Unsupported type {type(operand)} in {name}: as in CuPy, this argument must be on "
                "the device; upload it with cp.asarray()"
            )
        require_on_device(name, parts)
