import triton
import triton.language as tl


@triton.jit
def twice(x, y, count, BLOCK: tl.constexpr):
    index = tl.arange(0, BLOCK)
    tl.store(y + index, 2 * tl.load(x + index, mask=index < count), mask=index < count)
