"""On the path only under --devarray-as-cupy."""

raise ImportError(
    "cupyx needs CuPy's compiler and libraries, and devarray is standing in for CuPy; use SciPy on "
    "cp.asnumpy(array), or run this test without --devarray-as-cupy"
)
