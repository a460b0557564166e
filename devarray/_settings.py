"""Settings from the environment and the pytest plugin."""

import os
from collections.abc import Callable

from devarray._errors import MemoryCheckError


def parse_checks(text: str, source: str) -> bool:
    choice = text.strip().lower()
    if choice not in ("on", "off"):
        raise ValueError(f"{source} is {text!r}; set it to 'on' or 'off'")
    return choice == "on"


def simulated_devices() -> int:
    text = os.environ.get("DEVARRAY_SIMULATE", "").strip() or "0"
    if not text.isdecimal():
        raise ValueError(
            f"DEVARRAY_SIMULATE is {text!r}; set it to a number of devices, or 0 for none"
        )
    return int(text)


checks = parse_checks(os.environ.get("DEVARRAY_CHECKS") or "on", "DEVARRAY_CHECKS")

# The test that is running; None outside tests and inside wider-scoped fixtures.
current_test: str | None = None

# Told of each finding as it is raised.
listener: Callable[[MemoryCheckError], None] | None = None
