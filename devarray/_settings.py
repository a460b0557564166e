"""Settings from the environment and the test runner."""

import os
from collections.abc import Callable

from devarray._errors import MemoryCheckError

OFF, ON, STRICT, STRICT_START = CHECK_LEVELS = ("off", "on", "strict", "strict-start")


def parse_checks(text: str, source: str) -> str:
    """The level that `text` names, in any letter case. `source` is for the error."""
    level = str(text).strip().lower()
    if level not in CHECK_LEVELS:
        raise ValueError(f"{source} is {text!r}; set it to one of {', '.join(CHECK_LEVELS)}")
    return level


def simulated_devices() -> int:
    text = os.environ.get("DEVARRAY_SIMULATE", "").strip() or "0"
    if not text.isdecimal():
        raise ValueError(
            f"DEVARRAY_SIMULATE is {text!r}; set it to a number of devices, or 0 for none"
        )
    return int(text)


# The level of new arrays.
checks = parse_checks(os.environ.get("DEVARRAY_CHECKS") or ON, "DEVARRAY_CHECKS")

# The test that is running; None outside tests and inside wider-scoped fixtures.
test: str | None = None

# Told of each finding as it is raised.
listener: Callable[[MemoryCheckError], None] | None = None
