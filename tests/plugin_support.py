"""Helpers for the tests that run pytest."""

import re

import pytest

XDIST = pytest.mark.parametrize("workers", [[], ["-pxdist", "-n2"]], ids=["serial", "xdist"])
RERUNS = ["-ppytest_rerunfailures", "--reruns=2"]


def outcomes(result):
    """{test name: [each outcome other than passing]} from a run with -rfE."""
    found = {}
    for outcome, name in re.findall(r"^(FAILED|ERROR) \S+::(\w+)", str(result.stdout), re.M):
        found.setdefault(name, []).append(outcome)
    return found


def reports(result):
    """{test name: the text of its failures and errors}."""
    body = re.split(r"^(?:devarray: [a-z]|=+ short test summary)", str(result.stdout), flags=re.M)[
        0
    ]
    parts = re.split(r"^_+ (?:ERROR at \w+ of )?(?:\w+\.)?(\w+)\S* _+$", body, flags=re.M)
    found = {}
    for name, text in zip(parts[1::2], parts[2::2], strict=True):
        found[name] = found.get(name, "") + text
    return found
