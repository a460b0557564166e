"""One call that tests an operation, and its parts: assertions, layouts, holds and capture."""

from devarray._errors import HoldTimeoutWarning, LayoutError
from devarray._runner import LAYOUTS
from devarray.testing._assertions import assert_allclose, assert_array_equal, assert_close
from devarray.testing._capture import capture
from devarray.testing._checked import checked
from devarray.testing._hold import hold
from devarray.testing._layouts import with_layout
from devarray.testing._operation import SIZES, VARIATIONS, check_operation

__all__ = [
    "LAYOUTS",
    "SIZES",
    "VARIATIONS",
    "HoldTimeoutWarning",
    "LayoutError",
    "assert_allclose",
    "assert_array_equal",
    "assert_close",
    "capture",
    "check_operation",
    "checked",
    "hold",
    "with_layout",
]
