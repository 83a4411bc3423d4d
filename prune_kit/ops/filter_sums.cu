// Sums over R x S for every (K, C) pair of many weights. A block sums one tile of pairs of one weight.
// Every path adds a pair's taps in the same order, so the layout doesn't change a bit of the result.

enum Path : u8 { STREAM, CHANNEL_QUADS, STAGED, PAIRS };
enum Dtype : u8 { FLOAT32, FLOAT16, BFLOAT16 };

struct Layer {
  const void* weight;
  u64 output_start;
  u64 pairs;
  u32 taps;
  u32 tap_stride;  // C for KRSC, 1 for KCRS
  u32 tile_pairs;
  Path path;
  Dtype dtype;
  bool is_signed;
};

constexpr int TAPS_IN_FLIGHT = 9;

// A quad is four neighbouring values. It becomes one 16-byte store, whatever the dtype.
struct Float32 {
  using Scalar = float;
  using Quad = float4;
  __device__ static float widen(float value) { return value; }
  __device__ static float4 widen(float4 quad) { return quad; }
};

template <Dtype DTYPE>
struct Half {
  using Scalar = u16;
  using Quad = uint2;
  __device__ static float widen(u16 bits) { return DTYPE == BFLOAT16 ? from_bfloat16(bits) : from_float16(bits); }
  __device__ static float4 widen(uint2 quad) {
    return {widen(u16(quad.x)), widen(u16(quad.x >> 16)), widen(u16(quad.y)), widen(u16(quad.y >> 16))};
  }
};

template <class T>
struct Tile {
  using Scalar = typename T::Scalar;
  using Quad = typename T::Quad;
  static constexpr int QUADS_PER_16_BYTES = 16 / sizeof(Quad);

  const Scalar* weight;
  float* output;  // of this tile's first pair
  u64 first;
  u32 pairs, taps, tap_stride, kept_bits;

  __device__ float term(float value) const { return __uint_as_float(__float_as_uint(value) & kept_bits); }

  __device__ float4 terms(Quad quad) const {
    const float4 values = T::widen(quad);
    return {term(values.x), term(values.y), term(values.z), term(values.w)};
  }

  __device__ const Scalar* first_tap(u32 pair) const {
    const u64 row = (first + pair) / tap_stride;
    return weight + first + pair + row * tap_stride * (taps - 1);
  }

  // An odd-sized layer leaves the outputs of those after it unaligned.
  __device__ void store(u32 quad, float4 sums) const {
    float* target = output + 4 * quad;
    if (reinterpret_cast<u64>(output) % 16 == 0) {
      *reinterpret_cast<float4*>(target) = sums;
    } else {
      target[0] = sums.x, target[1] = sums.y, target[2] = sums.z, target[3] = sums.w;
    }
  }

  // All loads are issued before the first is used. Each value is read once, so it need not stay in the cache.
  template <int LOADS>
  __device__ static void load(Quad (&quads)[LOADS], const Scalar* source, u32 count) {
#pragma unroll
    for (int i = 0; i < LOADS; ++i) {
      const u32 quad = i * THREADS + threadIdx.x;
      quads[i] = quad < count ? __ldcs(reinterpret_cast<const Quad*>(source) + quad) : Quad{};
    }
  }

  // 1 x 1: nothing to add up.
  __device__ void stream() const {
    constexpr int LOADS = STREAM_LOADS * QUADS_PER_16_BYTES;
    Quad quads[LOADS];
    load(quads, weight + first, pairs / 4);
#pragma unroll
    for (int i = 0; i < LOADS; ++i) {
      const u32 quad = i * THREADS + threadIdx.x;
      if (quad < pairs / 4) store(quad, terms(quads[i]));
    }
    const u32 rest = pairs / 4 * 4 + threadIdx.x;
    if (rest < pairs) output[rest] = term(T::widen(weight[first + rest]));
  }

  // KRSC: a thread sums four neighbouring channels, so a warp reads one run of memory for each tap.
  __device__ void channel_quads() const {
    if (4 * threadIdx.x >= pairs) return;
    const Quad* source = reinterpret_cast<const Quad*>(first_tap(4 * threadIdx.x));
    float4 sums = {};
    for (u32 tap = 0; tap < taps; tap += TAPS_IN_FLIGHT) {
      Quad quads[TAPS_IN_FLIGHT];
#pragma unroll
      for (int i = 0; i < TAPS_IN_FLIGHT; ++i, source += tap_stride / 4) {
        quads[i] = tap + i < taps ? __ldcs(source) : Quad{};
      }
#pragma unroll
      for (int i = 0; i < TAPS_IN_FLIGHT; ++i) {
        const float4 next = terms(quads[i]);
        sums = {sums.x + next.x, sums.y + next.y, sums.z + next.z, sums.w + next.w};
      }
    }
    store(threadIdx.x, sums);
  }

  // KCRS: a pair's taps are neighbours, so the tile is read as one run and regrouped through shared memory.
  __device__ void staged(void* shared) const {
    constexpr int LOADS = STAGE_LOADS * QUADS_PER_16_BYTES;
    const Scalar* source = weight + first * taps;
    Scalar* stage = static_cast<Scalar*>(shared);
    const u32 values = pairs * taps;
    Quad quads[LOADS];
    load(quads, source, values / 4);
#pragma unroll
    for (int i = 0; i < LOADS; ++i) {
      const u32 quad = i * THREADS + threadIdx.x;
      if (quad < values / 4) static_cast<Quad*>(shared)[quad] = quads[i];
    }
    const u32 rest = values / 4 * 4 + threadIdx.x;
    if (rest < values) stage[rest] = source[rest];
    __syncthreads();
    if (taps == 9) {  // a constant count unrolls the commonest case
      sum_stage(stage, 9);
    } else {
      sum_stage(stage, taps);
    }
  }

  __device__ __forceinline__ void sum_stage(const Scalar* stage, u32 count) const {
#pragma unroll 1
    for (u32 pair = threadIdx.x; pair < pairs; pair += THREADS) {
      float sum = 0;
      for (u32 tap = 0; tap < count; ++tap) sum += term(T::widen(stage[pair * count + tap]));
      output[pair] = sum;
    }
  }

  // Either layout, at any alignment: a thread for each pair.
  __device__ void single_pairs() const {
    if (threadIdx.x >= pairs) return;
    const Scalar* source = first_tap(threadIdx.x);
    float sum = 0;
    for (u32 tap = 0; tap < taps; tap += TAPS_IN_FLIGHT) {
      Scalar values[TAPS_IN_FLIGHT];
#pragma unroll
      for (int i = 0; i < TAPS_IN_FLIGHT; ++i, source += tap_stride) {
        values[i] = tap + i < taps ? __ldg(source) : Scalar{};
      }
#pragma unroll
      for (int i = 0; i < TAPS_IN_FLIGHT; ++i) sum += term(T::widen(values[i]));
    }
    output[threadIdx.x] = sum;
  }
};

template <class T>
__device__ void sum_tile(const Layer& layer, u32 block, float* output, void* shared) {
  const u64 first = u64(block) * layer.tile_pairs;
  const Tile<T> tile = {
      static_cast<const typename T::Scalar*>(layer.weight),
      output + layer.output_start + first,
      first,
      u32(min(layer.pairs - first, u64(layer.tile_pairs))),
      layer.taps,
      layer.tap_stride,
      layer.is_signed ? 0xffffffffu : 0x7fffffffu,
  };
  switch (layer.path) {
    case STREAM: return tile.stream();
    case CHANNEL_QUADS: return tile.channel_quads();
    case STAGED: return tile.staged(shared);
    case PAIRS: return tile.single_pairs();
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1024 / THREADS)
    filter_l1(const __grid_constant__ Table<Layer> table, float* output) {
  __shared__ float4 shared[THREADS * STAGE_LOADS];
  u32 block;
  const Layer& layer = table.find(block);
  // DTYPES has a bit for each dtype in the table. The code for the others isn't compiled.
  const u32 dtype = DTYPES & 1 << layer.dtype;
  if (dtype & 1 << FLOAT32) return sum_tile<Float32>(layer, block, output, shared);
  if (dtype & 1 << FLOAT16) return sum_tile<Half<FLOAT16>>(layer, block, output, shared);
  if (dtype & 1 << BFLOAT16) return sum_tile<Half<BFLOAT16>>(layer, block, output, shared);
}
