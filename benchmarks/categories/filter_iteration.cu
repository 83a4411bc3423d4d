// Four ways to walk one float32 filter. Each has a grid-stride loop, so that it also runs as a single block.
// KRSC and TAPS (R x S) are compile-time constants.

struct Filter {
  u32 pairs;  // K x C
  u32 channels;
};

__device__ u32 offset(const Filter& f, u32 pair, u32 tap) {
  return KRSC ? (pair / f.channels * TAPS + tap) * f.channels + pair % f.channels : pair * TAPS + tap;
}

extern "C" __global__ void thread_per_pair(const __grid_constant__ Filter f, const float* weight, float* sums) {
  for (u32 pair = blockIdx.x * THREADS + threadIdx.x; pair < f.pairs; pair += gridDim.x * THREADS) {
    float sum = 0;
#pragma unroll
    for (u32 tap = 0; tap < TAPS; ++tap) sum += fabsf(__ldg(weight + offset(f, pair, tap)));
    sums[pair] = sum;
  }
}

// Four neighbouring channels, read in 16-byte loads. In KCRS they are one run of 4 x TAPS values.
extern "C" __global__ void vector_per_thread(const __grid_constant__ Filter f, const float* weight, float* sums) {
  for (u32 pair = 4 * (blockIdx.x * THREADS + threadIdx.x); pair < f.pairs; pair += 4 * gridDim.x * THREADS) {
    float sum[4] = {};
#pragma unroll
    for (u32 i = 0; i < TAPS; ++i) {
      const float4 quad = __ldg(reinterpret_cast<const float4*>(weight + offset(f, pair, KRSC ? i : 4 * i)));
      const float values[4] = {quad.x, quad.y, quad.z, quad.w};
#pragma unroll
      for (u32 j = 0; j < 4; ++j) sum[KRSC ? j : (4 * i + j) / TAPS] += fabsf(values[j]);
    }
    *reinterpret_cast<float4*>(sums + pair) = {sum[0], sum[1], sum[2], sum[3]};
  }
}

extern "C" __global__ void warp_per_pair(const __grid_constant__ Filter f, const float* weight, float* sums) {
  const u32 lane = threadIdx.x % 32;
  for (u32 pair = (blockIdx.x * THREADS + threadIdx.x) / 32; pair < f.pairs; pair += gridDim.x * THREADS / 32) {
    float sum = 0;
    for (u32 tap = lane; tap < TAPS; tap += 32) sum += fabsf(__ldg(weight + offset(f, pair, tap)));
    sum = warp_sum(sum);
    if (lane == 0) sums[pair] = sum;
  }
}

// A block copies 4 x THREADS pairs, which must be whole rows in KRSC, to shared memory in 16-byte loads.
extern "C" __global__ void shared_tiles(const __grid_constant__ Filter f, const float* weight, float* sums) {
  __shared__ float4 stage[THREADS * TAPS];
  for (u32 first = blockIdx.x * 4 * THREADS; first < f.pairs; first += gridDim.x * 4 * THREADS) {
    const float4* source = reinterpret_cast<const float4*>(weight + first * TAPS) + threadIdx.x;
    float4 quads[TAPS];
#pragma unroll
    for (u32 i = 0; i < TAPS; ++i) quads[i] = __ldg(source + i * THREADS);
#pragma unroll
    for (u32 i = 0; i < TAPS; ++i) stage[i * THREADS + threadIdx.x] = quads[i];
    __syncthreads();
#pragma unroll
    for (u32 i = 0; i < 4; ++i) {
      const u32 pair = i * THREADS + threadIdx.x;
      float sum = 0;
#pragma unroll
      for (u32 tap = 0; tap < TAPS; ++tap) sum += fabsf(reinterpret_cast<const float*>(stage)[offset(f, pair, tap)]);
      sums[first + pair] = sum;
    }
    __syncthreads();
  }
}
