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

// Bugs that change no result. The loads are volatile, or the compiler would drop them.
__device__ float first(float kept, float) { return kept; }
KERNEL(discards_the_next)  { if (I < n) y[I] = first(2 * x[I], ((volatile float*)x)[I + 1]); }
KERNEL(discards_the_prior) { if (I < n) y[I] = first(2 * x[I], ((volatile float*)x)[I - 1]); }
KERNEL(writes_far_away)    { if (I < n) y[I] = 2 * x[I]; if (I == 0) y[1 << 28] = 0; }
KERNEL(wraps_an_index)     { if (I < n) y[I] = 2 * x[I]; if (I == 0) y[int(0x7fffffffu + n)] = 0; }

// The same for matrices, with strides in elements.
#define MATRIX(name) extern "C" __global__ void name(float* x, float* y, int rows, int columns, \
    long long x_row, long long x_column, long long y_row, long long y_column)
#define INSIDE (I < rows * columns)
#define IN_X (I / columns * x_row + I % columns * x_column)
#define IN_Y (I / columns * y_row + I % columns * y_column)
#define STRIDED if (INSIDE) y[IN_Y] = 2 * x[IN_X];

MATRIX(strided)            { STRIDED }
MATRIX(writes_row_before)  { STRIDED if (I == 0) y[-y_row] = 0; }
MATRIX(writes_row_after)   { STRIDED if (I == 0) y[rows * y_row + columns - 1] = 0; }
MATRIX(clears_the_padding) { STRIDED if (I == 0) y[(columns - 1) * y_column + 1] = 0; }
MATRIX(assumes_dense_rows) { if (INSIDE) y[IN_Y] = 2 * x[x_column == 1 ? I : IN_X]; }
MATRIX(has_32_bit_offsets) { if (INSIDE) y[IN_Y] = 2 * x[int(IN_X)]; }

// Four elements at a time, if the matrices are dense and the condition holds.
#define DENSE (x_row == columns && y_row == columns && x_column == 1 && y_column == 1)
#define ALIGNED(pointer) ((unsigned long long)pointer % 16 == 0)
#define VECTORISED(condition)                                               \
    if (!(DENSE && condition)) { STRIDED }                                  \
    else if (I < rows * columns / 4) {                                      \
        float4 v = ((float4*)x)[I];                                         \
        ((float4*)y)[I] = make_float4(2 * v.x, 2 * v.y, 2 * v.z, 2 * v.w);  \
    }

MATRIX(vectorised)         { VECTORISED(ALIGNED(x) && ALIGNED(y)) }
MATRIX(checks_only_x)      { VECTORISED(ALIGNED(x)) }
MATRIX(checks_only_y)      { VECTORISED(ALIGNED(y)) }

// For check_operation: each of these fails in one variation only.
#define ROW (I / columns)
#define COLUMN (I % columns)
#define IS_DENSE(a) (a##_row * a##_column == (a##_column == 1 ? columns : rows) && a##_row > 0)
MATRIX(has_a_16_bit_index) { if (INSIDE && I == (unsigned short)I) y[IN_Y] = 2 * x[IN_X]; }
MATRIX(drops_the_tail)     { if (ROW < rows / 32 * 32) STRIDED }
MATRIX(assumes_one_order)  { if (IS_DENSE(x) && IS_DENSE(y)) { if (INSIDE) y[I] = 2 * x[I]; } else STRIDED }
MATRIX(assumes_unit_steps) { if (INSIDE) y[IN_Y] = 2 * x[x_column == 2 ? ROW * x_row + COLUMN : IN_X]; }
MATRIX(loses_the_sign)     { if (INSIDE) y[IN_Y] = 2 * x[x_row < 0 ? -IN_X : IN_X]; }
MATRIX(ignores_the_pitch)  { if (INSIDE) y[IN_Y] = 2 * x[x_column == 1 && x_row < 2 * columns ? I : IN_X]; }
MATRIX(clears_first)       { if (INSIDE) { *(volatile float*)(y + IN_Y) = 0; y[IN_Y] = 2 * *(volatile float*)(x + IN_X); } }
MATRIX(peeks_ahead)        { if (INSIDE) y[IN_Y] = first(2 * x[IN_X], ((volatile float*)x)[IN_X + 1]); }
MATRIX(peeks_behind)       { if (INSIDE) y[IN_Y] = first(2 * x[IN_X], ((volatile float*)x)[IN_X - 1]); }
MATRIX(scribbles_on_x)     { STRIDED if (I == 0 && rows == 257) x[0] = -1; }
