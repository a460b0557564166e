"""`python -m devarray`."""

import re

from support import run_child, run_python


def report(**environment):
    return run_child("-m", "devarray", **{"DEVARRAY_SIMULATE": "0", **environment})


def test_the_report_ends_with_the_planted_bugs():
    result = report(DEVARRAY_CHECKS="off")
    assert (result.returncode, result.stderr) == (0, "")
    parts = ["cuda-bindings", "cuda-core", "driver", "device 0", "round trip.*ok"]
    parts += [r"past the end of int32\[1\]", "count = DeviceArray", "were never written"]
    assert re.search(".*".join(parts), result.stdout, re.S)
    assert ("uses the simulator" in result.stdout) == ("Simulated GPU" in result.stdout)


def test_a_driver_with_no_gpu_is_not_a_broken_install():
    script = """
        import runpy
        cu.cuInit = lambda flags: (cu.CUresult.CUDA_ERROR_NO_DEVICE,)
        runpy.run_module("devarray", run_name="__main__")
    """
    assert re.search("none was found.*round trip.*ok", run_python(script), re.S)


def test_every_problem_is_listed_with_its_fix(tmp_path, driver_path):
    driver_path.write_text("not a library")
    (tmp_path / "cuda_core-1.1.0.dist-info").mkdir()
    (tmp_path / "cuda_core-1.1.0.dist-info/METADATA").write_text("Name: cuda-core\nVersion: 1.1.0")
    result = report(PYTHONPATH=str(tmp_path))
    assert result.returncode == 1
    assert "cuda-core 1.1.0 is too old; run: pip install --upgrade" in result.stderr
    assert "the CUDA driver does not load" in result.stderr


def test_a_driver_older_than_the_bindings_is_a_broken_install():
    script = """
        cu.cuDriverGetVersion = lambda: (0, cu.CUDA_VERSION - 1000)
        with pytest.raises(RuntimeError, match="update the driver, or run: pip install"):
            devarray.is_available()
    """
    assert run_python(script) == ""
