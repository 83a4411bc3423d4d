// Row and column sums of many [K, C] matrices. A matrix's first blocks sum its columns, which takes longest, and the
// others its rows. No atomics, so the order of the additions is fixed.

struct Matrix {
  u64 input_start;
  u64 output_start;
  u32 rows;
  u32 columns;
  u32 groups;
  u32 column_blocks;
};

constexpr u32 WARPS = THREADS / 32;

__device__ float strided_sum(const float* values, u32 first, u32 count, u32 step, u64 stride) {
  float sum = 0;
#pragma unroll 8
  for (u32 i = first; i < count; i += step) sum += __ldg(values + i * stride);
  return sum;
}

extern "C" __global__ void __launch_bounds__(THREADS)
    row_column_sums(const __grid_constant__ Table<Matrix> table, const float* input, float* output) {
  __shared__ float partial[WARPS][32];
  u32 block;
  const Matrix matrix = table.find(block);
  const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  input += matrix.input_start;
  output += matrix.output_start;

  if (block >= matrix.column_blocks) {
    const u32 row = (block - matrix.column_blocks) * WARPS + warp;
    if (row >= matrix.rows) return;
    const float sum = warp_sum(strided_sum(input + u64(row) * matrix.columns, lane, matrix.columns, 32, 1));
    if (lane == 0) output[row] = sum;
    return;
  }

  const u32 column = block * 32 + lane, group_rows = matrix.rows / matrix.groups;
  const bool inside = column < matrix.groups * matrix.columns;
  const float* top = input + u64(column / matrix.columns) * group_rows * matrix.columns + column % matrix.columns;
  partial[warp][lane] = strided_sum(top, warp, inside ? group_rows : 0, WARPS, matrix.columns);
  __syncthreads();
  if (warp == 0 && inside) {
    float sum = 0;
    for (u32 i = 0; i < WARPS; ++i) sum += partial[i][lane];
    output[matrix.rows + column] = sum;
  }
}
