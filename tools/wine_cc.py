"""Under Wine, run the host's cross compiler as if it were a Windows program.

usage: python wine_cc.py COMPILER [arguments]
"""

import ctypes
import os
import sys

to_unix = ctypes.cdll.kernel32.wine_get_unix_file_name
to_unix.restype = ctypes.c_char_p
words = [to_unix(word) if os.path.isabs(word) else word.encode() for word in sys.argv[1:]]
# subprocess can start a host program, but cannot wait for it.
spawn_and_wait = ctypes.windll.ntdll["__wine_unix_spawnvp"]
sys.exit(spawn_and_wait((ctypes.c_char_p * (len(words) + 1))(*words), True))
