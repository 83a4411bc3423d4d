// Bilinear resizing with no antialiasing, as F.interpolate does it.

// A plane is one channel of a contiguous image, or a whole channels_last one, whose CHANNELS alternate along a row.

#if defined(FLOAT32)
using Element = float;
__device__ float widened(Element value) { return value; }
__device__ Element narrowed(float value) { return value; }
#elif defined(BFLOAT16)
using Element = u16;
__device__ float widened(Element value) { return from_bfloat16(value); }
// To the nearest, and ties to even. Only sm_80 and later have an instruction for it.
__device__ Element narrowed(float value) {
#if __CUDA_ARCH__ >= 800
  Element narrow;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(narrow) : "f"(value));
  return narrow;
#else
  const u32 bits = __float_as_uint(value);
  return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
}
#else
using Element = u16;
__device__ float widened(Element value) { return from_float16(value); }
__device__ Element narrowed(float value) {
  Element narrow;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(narrow) : "f"(value));
  return narrow;
}
#endif

// The offsets of the two inputs on either side of an output's centre, and the second one's share.
struct Between {
  u32 first;
  u32 second;
  float share;

  Between() = default;
  __device__ Between(u32 position, u32 inputs, u32 outputs, u32 stride) {
    const float centre = fmaxf(float(inputs) / outputs * (position + 0.5f) - 0.5f, 0.f);
    const u32 before = min(u32(centre), inputs - 1);
    first = before * stride;
    second = min(before + 1, inputs - 1) * stride;
    share = centre - before;
  }

  __device__ float mix(float one, float other) const { return (1 - share) * one + share * other; }
};

#ifdef STORED
struct Images {
  u64 strides[4];
  u32 planes_per_image;
  u32 height;
  u32 width;
  u32 output_height;
  u32 output_width;
  u32 rows_per_band;
  u32 bands_per_plane;
  u32 threads;
};

struct alignas(STORED * sizeof(Element)) Stored { Element values[STORED]; };

// For inputs of any strides. A thread walks down a band of rows, and writes STORED neighbours in each. It mixes an
// input row across only once, and keeps that in registers, so an enlargement is little more than its stores.
extern "C" __global__ void __launch_bounds__(THREADS)
    resize(const __grid_constant__ Images images, const Element* __restrict__ input, Element* __restrict__ output) {
  const u32 thread = blockIdx.x * THREADS + threadIdx.x, stores = images.output_width * CHANNELS / STORED;
  if (thread >= images.threads) return;
  const u32 band = thread / stores, column = thread - band * stores, plane = band / images.bands_per_plane;
  const u32 top = (band - plane * images.bands_per_plane) * images.rows_per_band;
  const u32 bottom = min(top + images.rows_per_band, images.output_height);
  input += plane / images.planes_per_image * images.strides[0] + plane % images.planes_per_image * images.strides[1];
  Stored* target = reinterpret_cast<Stored*>(output) + (u64(plane) * images.output_height + top) * stores + column;

  // The walk would wait for memory at each new input row, so ask for them all now.
  const u32 first_row = Between(top, images.height, images.output_height, 1).first;
  const u32 last_row = min(Between(bottom - 1, images.height, images.output_height, 1).second, first_row + bottom - top);
  const u32 start = Between(column * STORED / CHANNELS, images.width, images.output_width, images.strides[3]).second;
#pragma unroll 1
  for (u32 row = first_row; row <= last_row; ++row)
    asm volatile("prefetch.global.L1 [%0];" ::"l"(input + row * images.strides[2] + start));

  Between across[STORED];
#pragma unroll
  for (u32 at = 0; at < STORED; ++at) {
    const u32 pixel = (column * STORED + at) / CHANNELS, channel = (column * STORED + at) % CHANNELS;
    across[at] = Between(pixel, images.width, images.output_width, images.strides[3]);
    across[at].first += channel * u32(images.strides[1]);
    across[at].second += channel * u32(images.strides[1]);
  }

  float upper[STORED], lower[STORED] = {};
  const auto advance_to = [&](u32 row) {
    const Element* line = input + row * images.strides[2];
#pragma unroll
    for (u32 at = 0; at < STORED; ++at) {
      upper[at] = lower[at];
      lower[at] = across[at].mix(widened(line[across[at].first]), widened(line[across[at].second]));
    }
  };
  u32 upper_row = ~0u, lower_row = ~0u;
#pragma unroll 1
  for (u32 row = top; row < bottom; ++row, target += stores) {
    const Between down(row, images.height, images.output_height, 1);
    if (down.first != upper_row) {
      if (down.first != lower_row) advance_to(down.first);
      advance_to(down.second);
      upper_row = down.first, lower_row = down.second;
    }
    Stored stored;
#pragma unroll
    for (u32 at = 0; at < STORED; ++at) stored.values[at] = narrowed(down.mix(upper[at], lower[at]));
    *target = stored;
  }
}
#else
struct Planes {
  u32 height;
  u32 width;
  u32 output_height;
  u32 output_width;
  u32 rows_per_block;
  u32 row_groups;  // threads that share a pair of columns, each taking every so many rows
  u32 blocks_per_plane;
};

constexpr u32 LOADED = 16 / sizeof(Element);
struct alignas(16) Loaded { Element values[LOADED]; };
struct alignas(2 * sizeof(Element)) Pair { Element values[2]; };

// For shrinking dense images whose rows can be read 16 bytes at a time. The kernel above would spend its time on
// narrow loads. Here a block first mixes whole rows into shared memory, and each thread then reuses one set of indices.
extern "C" __global__ void __launch_bounds__(THREADS) resize_rows(
    const __grid_constant__ Planes planes, const Element* __restrict__ input, Element* __restrict__ output) {
  extern __shared__ float4 shared[];
  const u32 plane = blockIdx.x / planes.blocks_per_plane;
  const u32 top = blockIdx.x % planes.blocks_per_plane * planes.rows_per_block;
  const u32 rows = min(planes.rows_per_block, planes.output_height - top);
  const u32 length = planes.width * CHANNELS, loads = length / LOADED;
  const Loaded* source = reinterpret_cast<const Loaded*>(input) + u64(plane) * planes.height * loads;

#pragma unroll 2
  for (u32 item = threadIdx.x; item < rows * loads; item += THREADS) {
    const u32 row = item / loads, column = item - row * loads;
    const Between down(top + row, planes.height, planes.output_height, loads);
    const Loaded upper = source[down.first + column], lower = source[down.second + column];
    const auto mixed = [&](u32 at) { return down.mix(widened(upper.values[at]), widened(lower.values[at])); };
#pragma unroll
    for (u32 at = 0; at < LOADED; at += 4)
      shared[item * (LOADED / 4) + at / 4] = {mixed(at), mixed(at + 1), mixed(at + 2), mixed(at + 3)};
  }
  __syncthreads();

  const u32 pairs = planes.output_width * CHANNELS / 2;
  Pair* target = reinterpret_cast<Pair*>(output) + (u64(plane) * planes.output_height + top) * pairs;
  const u32 group = threadIdx.x / pairs;
  if (group >= planes.row_groups) return;
  for (u32 pair = threadIdx.x - group * pairs; pair < pairs; pair += THREADS) {
    const u32 pixel = 2 * pair / CHANNELS, channel = 2 * pair - pixel * CHANNELS;
    const bool wraps = channel + 1 == CHANNELS;
    const Between left(pixel, planes.width, planes.output_width, CHANNELS);
    const Between right(pixel + wraps, planes.width, planes.output_width, CHANNELS);
    const u32 next = wraps ? 0 : channel + 1;
    const u32 places[4] = {u32(left.first) + channel, u32(left.second) + channel, u32(right.first) + next,
                           u32(right.second) + next};
#pragma unroll 4
    for (u32 row = group; row < rows; row += planes.row_groups) {
      const float* line = reinterpret_cast<const float*>(shared) + row * length;
      target[row * pairs + pair] = {{narrowed(left.mix(line[places[0]], line[places[1]])),
                                     narrowed(right.mix(line[places[2]], line[places[3]]))}};
    }
  }
}
#endif
