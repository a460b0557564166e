"""On the path only under --devarray-as-cupy."""

# pytest.importorskip skips only on this class. The summary counts skips by the first words.
raise ModuleNotFoundError(
    "cupyx needs CuPy's compiler and libraries, and devarray is standing in for CuPy; use SciPy on "
    "cp.asnumpy(array), or run this test without --devarray-as-cupy",
    name="cupyx",
)
