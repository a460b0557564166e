"""Assertions, awkward layouts, and ways to test how code uses its stream."""

from devarray._errors import HoldTimeoutWarning, LayoutError
from devarray._runner import LAYOUTS
from devarray.testing._assertions import assert_allclose, assert_array_equal, assert_close
from devarray.testing._capture import capture
from devarray.testing._checked import checked
from devarray.testing._hold import hold
from devarray.testing._layouts import with_layout

__all__ = [
    "LAYOUTS",
    "HoldTimeoutWarning",
    "LayoutError",
    "assert_allclose",
    "assert_array_equal",
    "assert_close",
    "capture",
    "checked",
    "hold",
    "with_layout",
]
