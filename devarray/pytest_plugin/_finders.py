"""Import finders that last as long as a run."""

import contextlib
import sys
from typing import Any

import pytest


def install_finder(config: pytest.Config, finder: Any) -> None:
    """Have `finder` asked before all others, until the run ends."""

    def remove() -> None:
        with contextlib.suppress(ValueError):  # a test or plugin may have restored the list
            sys.meta_path.remove(finder)

    sys.meta_path.insert(0, finder)
    config.add_cleanup(remove)
