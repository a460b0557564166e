"""From reports of damage to the error that carries them."""

from devarray import _settings
from devarray._errors import MemoryCheckError

_MOST_SHOWN = 10


def error_for(reports: list[str]) -> MemoryCheckError | None:
    more = [f"... and {len(reports) - _MOST_SHOWN} more"] if len(reports) > _MOST_SHOWN else []
    return MemoryCheckError("\n".join(reports[:_MOST_SHOWN] + more)) if reports else None


def raise_any(reports: list[str]) -> None:
    __tracebackhide__ = True
    if error := error_for(reports):
        if listener := _settings.listener:
            listener(error)
        try:
            raise error
        finally:
            del error  # its traceback refers to this frame, and would keep the arrays alive
