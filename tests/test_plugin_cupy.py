"""--devarray-as-cupy wins, or stops the run."""

import os

import pytest
from plugin_support import XDIST
from support import run_python, with_imports

LIBRARY = """
    try:
        import cupy
        DEVICES = cupy.cuda.runtime.getDeviceCount()
    except ImportError:
        DEVICES = 0
"""
NEEDS_THE_LIBRARY = """
    import library
    @pytest.mark.skipif(not library.DEVICES, reason="no CuPy")
    def test_it(): assert library.cupy is devarray.cupy
"""


@XDIST
def test_as_cupy(run_pytest, pytester, workers, tmp_path, monkeypatch):
    (tmp_path / "cupy.py").write_text("raise SystemExit('the real one')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    pytester.makepyfile(cupy="raise SystemExit('the one beside the tests')")
    pytester.makepyfile(test_sparse="import pytest; pytest.importorskip('cupyx')")
    pytester.makeconftest("import cupy; assert cupy.__name__ == 'cupy' and cupy.stand_in")
    source = """
        import importlib.util, subprocess, sys
        import cupy.cuda.runtime, cupy.linalg, cupy.testing
        from cupy.cuda import runtime
        from cupy.lib.stride_tricks import as_strided
        cp = pytest.importorskip("cupy", minversion="13")

        def test_it_is_ours():
            assert cp is devarray.cupy and runtime is devarray.cupy.cuda.runtime
            assert importlib.util.find_spec("cupy")
            with pytest.raises(ImportError, match="cupyx needs CuPy's compiler.*SciPy"):
                import cupyx.scipy

        def test_needs_cupyx():
            pytest.importorskip("cupyx.scipy.special")

        def test_child():
            code = "from cupy.random import rand; print(type(rand(2)).__module__)"
            assert subprocess.check_output([sys.executable, "-Pc", code]).strip() == b"cupy"

        def test_checks_apply():
            array = cp.zeros(1, "i4")
            runtime.memset(array.data.ptr, 0, 8)
    """
    result = run_pytest(source, "--devarray-as-cupy", "-rfE", *workers)
    result.assert_outcomes(passed=2, failed=1, skipped=2)
    result.stdout.fnmatch_lines(
        [
            "devarray: *standing in for cupy",
            "*allocated at*cp.zeros*",
            "devarray: 2 test(s) skipped because the stand-in for CuPy has no cupyx",
        ]
    )


def test_as_cupy_leaves_no_trace_and_refuses_to_come_second(pytester):
    pytester.makepyfile("import cupy.cuda\ndef test_it(): pass")
    script = """
        import contextlib, importlib.util, os, sys, types, pytest, devarray.cupy
        state = lambda: (os.environ.get("PYTHONPATH"), importlib.util.find_spec("cupy"))
        before = state()
        options = ["--devarray-as-cupy", "-Wignore"]
        assert pytest.main(options) == 0
        assert state() == before and "cupy.cuda" not in sys.modules
        assert devarray.cupy.cuda.__name__ == "devarray.cupy.cuda"
        assert devarray.cupy.ndarray.__module__ == "devarray.cupy"
        sys.modules["cupy"] = types.ModuleType("cupy")
        with contextlib.redirect_stderr(sys.stdout):
            assert pytest.main(options) == pytest.ExitCode.USAGE_ERROR
    """
    assert "the real CuPy is already imported" in run_python(script, imports=False)


def test_it_comes_before_later_plugins(pytester, monkeypatch):
    pytester.makepyfile(library=LIBRARY, its_plugin="import library")
    pytester.makepyfile(test_inner=with_imports(NEEDS_THE_LIBRARY))
    pytester.makefile(".ini", addopts="[pytest]\naddopts = --devarray-as-cupy")
    pytester.makefile(".ini", key="[pytest]\ndevarray_as_cupy = True")
    monkeypatch.setenv("PYTEST_PLUGINS", "devarray.pytest_plugin,its_plugin")
    script = """
        import os, sys, pytest
        for options in ["--devarray-as-cupy"], ["-c", "addopts.ini"], ["-c", "key.ini"], []:
            if not options:
                os.environ["PYTEST_ADDOPTS"] = "--devarray-as-cupy"
            pytest.main([*options, "-Wignore"])
            del sys.modules["its_plugin"], sys.modules["library"], sys.modules["test_inner"]
    """
    assert run_python(script, imports=False).count(" 1 passed in ") == 4


@XDIST
@pytest.mark.parametrize("real_cupy", [False, True])
def test_the_command_wins_against_an_earlier_plugin(
    run_pytest, pytester, monkeypatch, workers, real_cupy
):
    pytester.makepyfile(library=LIBRARY, its_plugin="import library")
    if real_cupy:  # in the working directory, which comes before PYTHONPATH
        pytester.makepyfile(cupy="class cuda:\n class runtime:\n  getDeviceCount = int")
    monkeypatch.setenv("PYTEST_PLUGINS", "its_plugin,devarray.pytest_plugin")
    source = NEEDS_THE_LIBRARY + "    def test_status(): assert False"
    result = run_pytest(source, "-odevarray_as_cupy=true", *workers)
    result.assert_outcomes(passed=1, failed=1, warnings=0)
    assert result.ret == pytest.ExitCode.TESTS_FAILED


def test_the_command_starts_again_only_once(run_pytest, pytester):
    pytester.makepyfile(its_plugin="import sys; sys.modules['cupy'] = sys")
    pytester.makeini("[pytest]\naddopts = -p its_plugin")
    result = run_pytest("", "--devarray-as-cupy")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines(["*the real CuPy is already imported*"])


def test_a_program_stops_if_an_earlier_plugin_looked_for_cupy(pytester):
    looks = [
        LIBRARY,
        "try: import os, cupy as cp\nexcept ImportError: pass",
        "try:\n\tfrom cupy.cuda import runtime\nexcept ImportError: pass",
        "import importlib.util\nHAS_CUPY = importlib.util.find_spec('cupy')",
    ]
    pytester.makepyfile(**{f"looks{number}": source for number, source in enumerate(looks)})
    pytester.makepyfile(library=LIBRARY, mentions="'>>> import cupy'")
    pytester.makepyfile(test_inner=with_imports(NEEDS_THE_LIBRARY))
    result = pytester.runpython_c(
        "import sys, pytest\n"
        "for plugin in 'looks0', 'looks1', 'looks2', 'looks3':\n"
        "    pytest.main(['-p', plugin, '--devarray-as-cupy'])\n"
        "    del sys.modules[plugin]\n"
        "pytest.main(['-pmentions', '-pdevarray.pytest_plugin', '-plibrary', '--devarray-as-cupy'])"
    )
    result.stderr.fnmatch_lines(
        [f"*too late: looks{n} is already*`-p devarray.pytest_plugin` ahead of*" for n in range(4)]
    )
    result.assert_outcomes(passed=1)
