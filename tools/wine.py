"""usage: python tools/wine.py FOLDER [arguments for Python]

Runs Python for Windows under Wine, after setting both up in FOLDER if they are not there.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

COMPILER = "x86_64-w64-mingw32-gcc"
_APT = "on Debian or Ubuntu: sudo apt-get install"
_NEEDED = {
    "wine": f"{_APT} wine wine64",
    COMPILER: f"{_APT} gcc-mingw-w64-x86-64-win32",
    "micromamba": "it is one file and needs no root: see https://mamba.readthedocs.io",
}


def windows_path(path):
    return "Z:" + str(path).replace("/", "\\")


def environment_for(folder):
    python, bridge = folder / "python/python.exe", Path(__file__).absolute().with_name("wine_cc.py")
    linux_only = ("PYTHON", "PYTHONPATH", "PYTHONHOME", "VIRTUAL_ENV")
    return {name: value for name, value in os.environ.items() if name not in linux_only} | {
        "WINEPREFIX": str(folder / "prefix"),
        "WINEDEBUG": "-all",
        # Wine 8's C runtime lacks functions that NumPy calls, so use the one beside Python.
        # The rest stop Wine from opening dialogs (.NET, a browser, a debugger) and adding menus.
        "WINEDLLOVERRIDES": "ucrtbase=n,b;mscoree,mshtml,winedbg.exe,winemenubuilder.exe=",
        # The suite starts hundreds of processes, so keep bytecode, apart from the host's.
        "PYTHONDONTWRITEBYTECODE": "",
        "PYTHONPYCACHEPREFIX": windows_path(folder / "bytecode"),
        "VENV": windows_path(folder / "venv"),
        "CC": f'"{windows_path(python)}" "{windows_path(bridge)}" {COMPILER}',
    }


def set_up(folder, environment):
    python = folder / "python"
    shutil.rmtree(python, ignore_errors=True)  # left by a set-up that failed
    create = "create --quiet --yes --platform win-64 --override-channels --channel conda-forge"
    # Later Pythons call functions that Wine 8 lacks.
    subprocess.run(["micromamba", *create.split(), "--prefix", python, "python=3.11"], check=True)
    subprocess.run(["wine", "winecfg", "-v", "win10"], env=environment, check=True)


def main(folder, *arguments):
    if missing := [f"{name} ({how})" for name, how in _NEEDED.items() if not shutil.which(name)]:
        sys.exit("\n  ".join(["to test under Wine, first install:", *missing]))
    folder = Path(folder).absolute()
    environment = environment_for(folder)
    if not (folder / "ready").exists():
        set_up(folder, environment)
        (folder / "ready").touch()
    # Through pipes, because Python under Wine 8 does not start on streams that are files.
    with subprocess.Popen(
        ["wine", folder / "python/python.exe", *arguments],
        env=environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    ) as process:
        process.stdin.close()
        subprocess.run(["cat"], stdin=process.stdout)
    sys.exit(process.returncode)


if __name__ == "__main__":
    main(*sys.argv[1:])
