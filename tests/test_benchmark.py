"""The benchmark command."""

import re
import subprocess
import sys

from support import HERE


def test_every_benchmark_operation_runs():
    options = ["--only", "^(?!process|typical test among)", "--largest", "1", "--seconds", "0"]
    table = subprocess.check_output([sys.executable, HERE.parent / "benchmarks/run.py", *options])
    assert re.search(r"\| typical test, 4 KiB( \| [\d.e+]+ \S?s){3} \|", table.decode())
