"""What the simulator needs of Linux or Windows: a compiler, a library and pages."""

import contextlib
import ctypes
import mmap
import os
import shlex
import sys
import tempfile

from devarray._cuda.system import DRIVER_NAME as DRIVER_NAME

if sys.platform == "win32":
    from ctypes import wintypes

    C_COMPILER, DRIVER_FLAGS = "gcc", ["-shared"]
    _MEM_RESET, _PAGE_READWRITE = 0x80000, 4
    _kernel32 = ctypes.WinDLL("kernel32")

    def driver_is_loaded() -> bool:
        """Whether this process has loaded a driver library already."""
        _kernel32.GetModuleHandleW.restype = wintypes.HMODULE
        return bool(_kernel32.GetModuleHandleW(DRIVER_NAME))

    def private_pages(size: int) -> mmap.mmap:
        """Zeroed pages that take up memory only once they are touched."""
        return mmap.mmap(-1, size)

    def discard(pages: mmap.mmap) -> None:
        """Give the memory back and keep the addresses. The contents become undefined."""
        start, size = ctypes.byref(ctypes.c_char.from_buffer(pages)), ctypes.c_size_t(len(pages))
        _kernel32.VirtualAlloc(start, size, _MEM_RESET, _PAGE_READWRITE)

    def library_folder(version: str) -> contextlib.AbstractContextManager[str]:
        """Where to build and load a library. It is kept, as a loaded one cannot be deleted."""
        folder = os.path.join(os.environ["LOCALAPPDATA"], "devarray", version)
        os.makedirs(folder, exist_ok=True)
        return contextlib.nullcontext(folder)

    def split_command(line: str) -> list[str]:
        """The words of a command line. Backslashes are part of a word."""
        return [word.strip('"') for word in shlex.split(line, posix=False)]

else:
    C_COMPILER, DRIVER_FLAGS = "cc", ["-shared", "-fPIC", f"-Wl,-soname,{DRIVER_NAME}"]

    def driver_is_loaded() -> bool:
        """Whether this process has loaded a driver library already."""
        try:
            ctypes.CDLL(DRIVER_NAME, mode=os.RTLD_NOLOAD)
        except OSError:
            return False
        return True

    def private_pages(size: int) -> mmap.mmap:
        """Zeroed pages that take up memory only once they are touched."""
        return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)

    def discard(pages: mmap.mmap) -> None:
        """Give the memory back and keep the addresses. The contents become undefined."""
        pages.madvise(mmap.MADV_DONTNEED)

    def library_folder(version: str) -> contextlib.AbstractContextManager[str]:
        """Where to build and load a library. It is deleted afterwards."""
        return tempfile.TemporaryDirectory(prefix=f"devarray-{version}-")

    def split_command(line: str) -> list[str]:
        """The words of a command line."""
        return shlex.split(line)
