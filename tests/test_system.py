"""What differs between Linux and Windows: the driver library, timers, pages and the shell."""

import ctypes
import json
import math
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import run_python, sleep_holding_the_gil

from devarray._cuda import system
from devarray.simulator import _system as simulators

WINDOWS = sys.platform == "win32"
ASK = """
    from devarray._cuda import system
    try:
        print(system.driver_is_installed())
    except RuntimeError as error:
        print(error)
"""
INSTALL = """
    import devarray
    try:
        devarray.simulator.install()
        print(devarray.is_available())
    except RuntimeError as error:
        print(error)
"""


def ask(prelude="", **environment):
    return run_python(prelude + ASK, imports=False, **{"DEVARRAY_SIMULATE": "0"} | environment)


def install(prelude="", **environment):
    return run_python(prelude + INSTALL, imports=False, DEVARRAY_SIMULATE="0", **environment)


def build(library, code, *flags):
    source = library.with_name("source.c")
    source.write_text(code)
    compiler = simulators.split_command(os.environ.get("CC") or simulators.C_COMPILER)
    subprocess.run([*compiler, "-o", library, source, *flags], check=True)


@pytest.fixture
def no_driver(monkeypatch):
    if ask() == "True\n":
        pytest.skip("this machine has a driver")
    monkeypatch.delenv("DEVARRAY_SIMULATE")


def test_with_no_driver_nothing_is_available_and_tests_skip(no_driver, run_pytest):
    assert run_python("print(devarray.is_available())") == "False\n"
    source = """
        def test_fixture(cuda_stream): pass
        @pytest.mark.needs_gpu
        def test_marker(): pass
        def test_plain(): pass
    """
    result = run_pytest(source, "-rs")
    result.assert_outcomes(passed=1, skipped=2)
    result.stdout.fnmatch_lines(["*there is no CUDA driver*"])


def test_the_simulator_counts_as_a_driver_even_after_none_was_found(no_driver):
    prelude = """
    import devarray, devarray._cuda.system
    assert not devarray._cuda.system.driver_is_installed()
    devarray.simulator.install()"""
    assert ask(prelude) == "True\n"


def test_asking_for_the_driver_imports_nothing_heavy():
    script = """
        import sys
        before = set(sys.modules)
        from devarray._cuda import system
        system.driver_is_installed()
        print([name for name in set(sys.modules) - before if name.startswith(("numpy", "cuda"))])
    """
    assert run_python(script, imports=False, DEVARRAY_SIMULATE="0") == "[]\n"


def test_a_driver_that_is_not_a_library_is_broken(driver_path):
    driver_path.write_text("not a library")
    assert ask().startswith("the CUDA driver does not load (")
    assert ask().endswith("); reinstall it\n")


def test_a_driver_that_misses_a_library_is_broken_and_not_absent(driver_path):
    part = driver_path.with_name("part" + driver_path.suffix)
    build(part, "int part(void) { return 1; }", "-shared")
    build(
        driver_path,
        "int part(void); int f(void) { return part(); }",
        part,
        *simulators.DRIVER_FLAGS,
    )
    assert ask() == "True\n"
    part.unlink()
    assert ask().startswith("the CUDA driver does not load (")


@pytest.mark.skipif(not shutil.which("localedef"), reason="needs glibc's localedef")
@pytest.mark.parametrize("encoding", ["UTF-8", "KOI8-R"])
def test_absent_and_broken_drivers_are_told_apart_in_russian(
    no_driver, driver_path, tmp_path, encoding
):
    name = f"ru_RU.{encoding}"
    subprocess.run(["localedef", "-i", "ru_RU", "-f", encoding, tmp_path / name])
    russian = {"LOCPATH": str(tmp_path), "LC_ALL": name, "LANGUAGE": "ru"}
    prelude = """
    import contextlib, locale, os
    with contextlib.suppress(locale.Error):
        locale.setlocale(locale.LC_ALL, "")
    print(os.strerror(2))"""
    missing_file, answer = ask(prelude, **russian).splitlines()
    if missing_file.isascii():
        pytest.skip("needs glibc's locales and translations")
    assert answer == "False"
    driver_path.write_text("not a library")
    assert "the CUDA driver does not load" in ask(prelude, **russian)


def test_the_simulator_refuses_once_another_driver_is_loaded(driver_path):
    build(driver_path, "int driver;", *simulators.DRIVER_FLAGS)
    prelude = f"""
    import ctypes
    ctypes.CDLL({str(driver_path)!r})"""
    assert install(prelude).startswith("the real CUDA driver is already in use")


@pytest.fixture
def nothing_built(tmp_path, monkeypatch):
    monkeypatch.setenv("LOCALAPPDATA", str(tmp_path / "with space"))


def test_the_simulator_needs_a_compiler_that_works(nothing_built):
    assert "'absent' was not found; install gcc or clang, or set CC" in install(CC="absent")
    for code, output in [("exit(str(6 * 7))", "42"), ("pass", "")]:
        report = install(CC=f'"{sys.executable}" -c "{code}"')
        assert "could not build the simulator; set CC to gcc or clang" in report
        assert output in report
    assert install() == "True\n"


def test_processes_can_build_the_simulator_at_once(nothing_built):
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(install, [""] * 3)) == ["True\n"] * 3
    if WINDOWS:
        assert install(CC="absent") == "True\n"


@pytest.mark.parametrize("seconds", [0, 1e-12, 0.02])
def test_a_timer_fires_while_the_gil_is_held(seconds):
    words = (ctypes.c_uint32 * 12)()
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # so that no Python thread can take a turn either
    try:
        cancel = system.start_timer(ctypes.addressof(words) + 16, seconds)
        deadline = time.monotonic() + 30
        while not words[4] and time.monotonic() < deadline:
            sleep_holding_the_gil(0.005)
        fired = words[4]
    finally:
        sys.setswitchinterval(interval)
    cancel()
    assert fired > 1
    assert words[:4] + words[8:] == [0] * 8


def test_a_timer_that_is_cancelled_or_not_due_writes_nothing():
    never, cancelled, witness = slots = [(ctypes.c_uint64 * 2)() for _ in range(3)]
    cancels = [
        system.start_timer(ctypes.addressof(slot), seconds)
        for slot, seconds in zip(slots, [math.inf, 0.3, 0.5], strict=True)
    ]
    cancels.pop(1)()
    before = cancelled[:]
    deadline = time.monotonic() + 30
    while not witness[0] and time.monotonic() < deadline:
        time.sleep(0.01)
    for cancel in cancels:
        cancel()
    assert witness[0]
    assert (never[:], cancelled[:]) == ([0, 0], before)


def test_discarded_pages_keep_their_address_and_can_be_written_again():
    pages = simulators.private_pages(1 << 20)
    address = ctypes.addressof(ctypes.c_char.from_buffer(pages))
    assert pages[:] == bytes(1 << 20)
    ctypes.memset(address, 1, 1 << 20)
    simulators.discard(pages)
    ctypes.memset(address, 2, 1 << 20)
    assert pages[:] == b"\2" * (1 << 20)


@pytest.mark.skipif(WINDOWS, reason="Windows has no affinity in the standard library")
def test_usable_cores_follows_the_affinity():
    script = """
        import os
        from devarray._cuda import system
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        print(system.usable_cores())
    """
    assert run_python(script, imports=False) == "1\n"


PLAIN = [
    "-x",
    "--devarray-checks=strict",
    r"a\b.py::test[(1, 2)-a&b|c>d]",
    "it's;^*",
    "@a,b",
    "-p:a",
]
EXPANDING = ["$HOME `a` $(b)", 'say "a&b"', "\u201ca\u201d", "%PATH%", ""]


@pytest.mark.parametrize("shell", ["cmd", "pwsh"] if WINDOWS else ["sh"])
def test_a_quoted_command_reaches_the_program_unchanged(shell, tmp_path):
    if not shutil.which(shell):
        pytest.skip(f"needs {shell}")
    words = PLAIN if shell == "cmd" else PLAIN + EXPANDING
    (tmp_path / "show.py").write_text("import json, sys; print(json.dumps(sys.argv[1:]))")
    line = system.quote_command([os.path.basename(sys.executable), "show.py", *words])
    path = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]
    output = subprocess.check_output(
        line if shell == "cmd" else [shell, "-c", line],
        shell=shell == "cmd",
        cwd=tmp_path,
        env=os.environ | {"PATH": path},
    )
    assert json.loads(output) == words
