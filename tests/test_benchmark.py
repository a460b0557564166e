"""The benchmark command. These tests read its table, never its times."""

import re
import subprocess
import sys

import pytest
from support import HERE, run_child

RUN = str(HERE.parent / "benchmarks" / "run.py")
TIME = r" \| [\d.e+]+ \S*s"
QUICKLY = ["--largest", "0.07", "--seconds", "0"]


def test_every_operation_runs():
    result = run_child(RUN, "--only", "^(?!process|typical test among|check_op)", *QUICKLY)
    assert (result.returncode, result.stderr) == (0, "")
    assert re.search(rf"\| a whole small test, 4 KiB({TIME}){{3}} \|", result.stdout)
    assert re.search(rf"\| empty, 4 KiB({TIME}){{3}} \|.* writes poison", result.stdout)
    assert re.search(rf"\| \(a == b\).all\(\), 4 KiB \|  \| {TIME} \|.* on the host", result.stdout)
    strict, scratch = result.stdout.split("| default | strict |")[1].split("| plain pool |")
    assert re.search(rf"\| test of a 128 x 128 matrix product({TIME}){{2}}", strict)
    assert re.search(rf"\| allocate, fill and free, 4 KiB({TIME}){{2}} \| [\d.]+x", scratch)


def test_a_row_is_printed_before_the_next_is_measured():
    command = [sys.executable, RUN, "--only", "^upload, 4 KiB|first download", *QUICKLY]
    with subprocess.Popen(command, stdout=subprocess.PIPE, bufsize=0) as process:
        seen = b""
        while b"upload, 4 KiB" not in seen:
            seen += process.stdout.read(1 << 16) or pytest.fail(seen.decode())
        rest = process.stdout.read().decode()
    assert b"first download" not in seen
    assert re.search(rf"\| process: first download{TIME} \|  \|", rest)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--only", "("], "is not a regular expression"),
        (["--only", "no such row"], "no row matches"),
        (["--seconds", "inf"], "pass a finite number"),
    ],
)
def test_bad_options_are_refused(options, message):
    result = run_child(RUN, *options)
    assert result.returncode
    assert message in result.stderr
