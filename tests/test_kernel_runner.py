"""What runs our kernels on the simulator. The unmarked tests are for a GPU too, to compare."""

import numpy as np
import ptx
import pytest
from kernel_support import Kernels, kernels
from simulator_support import PAGE, allocated, mapped_pages
from support import memset, peek, run_python, same

from devarray import DeviceArray, testing

SOURCE = """
#define KERNEL extern "C" __global__ void
#define I (blockIdx.x * blockDim.x + threadIdx.x)
#define EACH(i, n) for (long long i = I; i < n; i += gridDim.x * blockDim.x)

template <class T> __device__ void arithmetic(const T* x, const T* y, T* z, int n) {
    EACH(i, n) {
        T a = x[i], b = y[i], results[] = {a * b - 3, a / b, a % b, a / 7, a >> 3, (a >> 2) & 31,
            min(a, b), a < b ? -a : ~b, T(float(a) * 0.25f), T(short(a))};
        for (int k = 0; k < 10; k++) z[k * n + i] = results[k];
    }
}
KERNEL on_int32(int* x, int* y, int* z, int n) { arithmetic(x, y, z, n); }
KERNEL on_int64(long long* x, long long* y, long long* z, int n) { arithmetic(x, y, z, n); }

KERNEL on_float32(const float4* x, float4* y, float scale) {
    float4 v = x[I];
    y[I] = make_float4(v.x * scale + 1, v.y / scale, fmaxf(v.z, 0), v.w > 0 ? sqrtf(v.w) : -1);
}

KERNEL sum(const float* x, long long stride, int n, float* total) {
    __shared__ float part[128];
    part[threadIdx.x] = 0;
    EACH(i, n) part[threadIdx.x] += x[i * stride];
    for (int half = 64; half; half /= 2) {
        __syncthreads();
        if (threadIdx.x < half) part[threadIdx.x] += part[threadIdx.x + half];
    }
    if (threadIdx.x == 0) atomicAdd(total, part[0]);
}

KERNEL take_tickets(int* tickets) {
    extern __shared__ int counter[];
    if (threadIdx.x == blockDim.x - 1) *counter = 0;
    __syncthreads();
    tickets[I] = atomicAdd(counter, 1);
}

KERNEL number(int* y) {
    int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
    int i = ((block * blockDim.z + threadIdx.z) * blockDim.y + threadIdx.y) * blockDim.x;
    y[i + threadIdx.x] = i + threadIdx.x;
}

KERNEL shuffles(int* y) { y[I] = __shfl_down_sync(~0u, y[I], 1); }
"""
ours = Kernels(SOURCE)
random = np.random.default_rng


def double(stream, x, y, size, grid=1, block=32):
    kernels.launch("correct", stream, x, y, np.int32(size), grid=grid, block=block)


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_integer_arithmetic(dtype, cuda_stream):
    limit = np.iinfo(dtype).max
    # Of every magnitude, because the compiler divides small int64 values in another way.
    shifts = np.arange(999, dtype=dtype) % limit.bit_length()
    a, b = random(0).integers(-limit, limit, (2, 999), dtype) >> shifts
    b = random(1).permutation(b) | 1
    x, y, z = *map(DeviceArray.from_numpy, (a, b)), DeviceArray.empty((10, 999), dtype)
    pointers = x.data_ptr(), y.data_ptr(), z.data_ptr()
    ours.launch(f"on_{dtype}", cuda_stream, *pointers, np.int32(999), grid=3, block=50)
    expected = [a * b - 3, abs(a) // abs(b) * np.sign(a) * np.sign(b), np.fmod(a, b)]
    expected += [abs(a) // 7 * np.sign(a), a >> 3, a >> 2 & 31, np.minimum(a, b)]
    expected += [np.where(a < b, -a, ~b), (a.astype("f4") / 4).astype(dtype), a.astype("i2")]
    same(z.to_numpy(), np.array(expected))


def test_float_arithmetic_on_vectors(cuda_stream):
    host = random(0).standard_normal((64, 4), "f4")
    host[0] = np.nan
    x, y = DeviceArray.from_numpy(host), DeviceArray.empty(host.shape, "f4")
    ours.launch(
        "on_float32", cuda_stream, x.data_ptr(), y.data_ptr(), np.float32(4), grid=2, block=32
    )
    a, b, c, d = host.T
    expected = [a * 4 + 1, b / 4, np.fmax(c, 0), np.where(d > 0, np.sqrt(abs(d)), -1)]
    same(y.to_numpy(), np.stack(expected, axis=1))


@pytest.mark.parametrize("grid", [3, 1000])
def test_a_reduction_in_shared_memory_with_a_negative_stride(grid, cuda_stream):
    host = random(0).integers(0, 9, 200_001).astype("f4")
    x, total = DeviceArray.from_numpy(host)[::-2], DeviceArray.zeros(1, "f4")
    arguments = x.data_ptr(), np.int64(-2), np.int32(x.size), total.data_ptr()
    ours.launch("sum", cuda_stream, *arguments, grid=grid, block=128)
    testing.assert_array_equal(total, [host[::-2].sum()])


def test_atomics_give_each_thread_its_own_result(cuda_stream):
    tickets = DeviceArray.empty((3, 40), "i4")
    ours.launch("take_tickets", cuda_stream, tickets.data_ptr(), grid=3, block=40, shmem_size=4)
    assert np.sort(tickets.to_numpy()).tolist() == [list(range(40))] * 3


def test_three_dimensions(cuda_stream):
    y = DeviceArray.empty(30 * 24, "i4")
    ours.launch("number", cuda_stream, y.data_ptr(), grid=(5, 3, 2), block=(2, 4, 3))
    testing.assert_array_equal(y, np.arange(y.size, dtype="i4"))


def test_one_access_spans_two_mappings(cuda_stream):
    with mapped_pages(2) as address:
        x = address + PAGE - 8
        memset(x, 0x40, 16, cuda_stream)
        double(cuda_stream, x, x, 4)
        assert peek(x, 16, cuda_stream) == (2 * np.frombuffer(b"\x40" * 16, "f4")).tobytes()


@pytest.mark.simulated
def test_a_launch_runs_in_stream_order_and_only_when_waited_for(cuda_stream_factory):
    stream, other = cuda_stream_factory(), cuda_stream_factory()
    with allocated(8) as x:
        memset(x, 0x40, 4, stream)
        double(stream, x, x + 4, 1)
        memset(x, 0, 4, stream)
        assert peek(x + 4, 4, other) == bytes(4)
        assert peek(x, 8, stream) == bytes(4) + (2 * np.frombuffer(b"\x40" * 4, "f4")).tobytes()


def test_a_captured_launch_runs_at_each_replay(cuda_device, cuda_stream):
    x = DeviceArray.from_numpy(np.ones(3, "f4"))
    pointer, builder = x.data_ptr(), cuda_device.create_graph_builder().begin_building()
    double(builder, pointer, pointer, 3)
    graph = builder.end_building().complete()
    graph.launch(cuda_stream), graph.launch(cuda_stream)
    testing.assert_array_equal(x, [4, 4, 4])


@pytest.mark.parametrize(
    ("offset", "error"), [(PAGE - 4, "ILLEGAL_ADDRESS"), (2, "MISALIGNED_ADDRESS")]
)
def test_a_fault_shows_at_the_next_wait(offset, error):
    source = f"""
        from kernel_support import kernels
        from simulator_support import PAGE, map_page, status
        Device().set_current()
        stream, x = Device().create_stream(), int(ok(cu.cuMemAddressReserve(2 * PAGE, 0, 0, 0)))
        map_page(x)
        for y in (x + PAGE - 8, x + {offset}):
            kernels.launch("correct", stream, x, y, np.int32(2), grid=1, block=2)
            print(status(cu.cuStreamSynchronize(stream.handle)))
    """
    assert run_python(source).split() == ["SUCCESS", error]


@pytest.mark.parametrize("shape", [{"block": 1025}, {"block": (32, 33)}, {"grid": (1, 65536)}])
def test_a_launch_beyond_the_limits_is_refused(shape, cuda_stream):
    with pytest.raises(Exception, match="CUDA_ERROR_INVALID_VALUE"):
        double(cuda_stream, 0, 0, 0, **shape)


def test_cuda_core_refuses_an_empty_grid_before_the_driver_can(cuda_stream):
    with pytest.raises(ValueError, match="grid"):
        double(cuda_stream, 0, 0, 0, grid=0)


@pytest.mark.simulated
def test_an_argument_that_is_too_narrow_is_refused(cuda_stream):
    with pytest.raises(TypeError, match=r"\[8, 8, 4\] bytes, but was given \[8, 4, 4\]"):
        double(cuda_stream, 0, np.int32(0), 0)


@pytest.mark.simulated
def test_an_unknown_instruction_is_named(cuda_stream):
    with pytest.raises(NotImplementedError, match=r"shuffles needs .*shfl\.sync\.down\.b32"):
        ours.launch("shuffles", cuda_stream, 0, grid=1, block=32)


@pytest.mark.parametrize(
    ("line", "named"),
    [("add.sat.s32 %r0, %r0, 1", "add.sat.s32"), ("mov.u32 %r0, %laneid", "%laneid")],
)
def test_an_unknown_modifier_or_operand_is_named_even_if_never_reached(line, named):
    with pytest.raises(NotImplementedError, match=named):
        ptx.Kernel(f".entry k()\n{{\n.reg .b32 %r<1>;\nret;\n{line};\n}}", "k")
