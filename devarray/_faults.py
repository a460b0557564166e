"""What the driver's errors say about the code under test."""

import re
import textwrap

_MOST_ARRAYS = 20
# The errors that ruin a context: what a kernel did, after cuda.h's account of each.
FATAL = {
    "ILLEGAL_ADDRESS": "read or wrote an address with no memory behind it: outside an array, or "
    "through a pointer whose array is gone",
    "MISALIGNED_ADDRESS": "read or wrote an address that is not aligned for its type, as a vector "
    "load from an offset array does",
    "ASSERT": "failed an assert(), whose message is in the captured stderr",
    "LAUNCH_FAILED": "trapped, for example on a bad pointer or outside its shared memory",
    "LAUNCH_TIMEOUT": "ran for longer than the display's watchdog allows",
    "ILLEGAL_INSTRUCTION": "ran an illegal instruction",
    "HARDWARE_STACK_ERROR": "overflowed or corrupted its call stack",
    "INVALID_ADDRESS_SPACE": "used an address in the wrong memory space for its instruction",
    "INVALID_PC": "jumped outside its code",
}
# As the driver, the runtime and their messages spell it; or its effect, if nobody looked at it.
_REFUSAL = re.compile("INVALID_VALUE|InvalidValue|invalid argument|never written")
REFUSED_UNDER_STRICT = (
    "Under strict checks, a driver copy or fill that reaches outside an array writes nothing and "
    "returns CUDA_ERROR_INVALID_VALUE. The default checks would say how far it reached."
)


def describe_fatal(error: str) -> str:
    cause = FATAL.get(error.removeprefix("CUDA_ERROR_"))
    return (
        f"{error}: " + (f"a kernel {cause}." if cause else "the GPU met a fatal error.") + "\n"
        "That ruins the CUDA context, and only a new process can use the GPU again."
    )


def may_be_refusal(error: BaseException) -> bool:
    """Whether a failure under strict checks may be a copy or fill that the driver refused.

    False if it says so already.
    """
    text = f"{error} {error.__cause__} {getattr(error, '__notes__', '')}"
    return REFUSED_UNDER_STRICT not in text and bool(_REFUSAL.search(text))


def list_arrays(arrays: list[str]) -> str:
    lines = arrays[-_MOST_ARRAYS:]
    if len(arrays) > _MOST_ARRAYS:
        lines.insert(0, f"{len(arrays) - _MOST_ARRAYS} earlier arrays, and")
    if not lines:
        return "This test took the pointers of no devarray arrays."
    return "This test took the pointers of:\n" + textwrap.indent("\n".join(lines), "  ")
