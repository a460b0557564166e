// y[i] = 2 * x[i], and the same with one planted bug each.
#define KERNEL(name) extern "C" __global__ void name(float* x, float* y, int n)
#define I int(blockIdx.x * blockDim.x + threadIdx.x)

KERNEL(correct)            { if (I < n) y[I] = 2 * x[I]; }
KERNEL(skips_the_last)     { if (I < n - 1) y[I] = 2 * x[I]; }
KERNEL(assumes_zero)       { if (I < n) y[I] += 2 * x[I]; }
KERNEL(writes_past_end)    { if (I < n) y[I] = 2 * x[I]; if (I == 0) ((char*)(y + n))[0] = 0; }
KERNEL(writes_before)      { if (I < n) y[I] = 2 * x[I]; if (I == 0) ((char*)y)[-1] = 0; }
KERNEL(copies_too_many)    { if (I < n) y[I] = 2 * x[I]; if (I == n) y[I] = x[I]; }
KERNEL(reads_past_end)     { if (I < n) y[I] = 2 * x[I] + 0 * x[I + 1]; }
KERNEL(overwrites_input)   { if (I < n) y[I] = x[I] *= 2; }
