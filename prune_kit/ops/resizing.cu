// Bilinear resizing with no antialiasing, as F.interpolate does it. A thread makes all colours of one pixel.

struct Images {
  u64 input_strides[4];
  u64 output_strides[4];
  u32 channels;
  u32 height;
  u32 width;
  u32 output_height;
  u32 output_width;
  u32 blocks_per_image;
};

#if defined(FLOAT32)
using Element = float;
__device__ float widened(Element value) { return value; }
__device__ Element narrowed(float value) { return value; }
#elif defined(BFLOAT16)
using Element = u16;
__device__ float widened(Element value) { return from_bfloat16(value); }
// To the nearest, and ties to even. Only sm_80 and later have an instruction for it.
__device__ Element narrowed(float value) {
  const u32 bits = __float_as_uint(value);
  return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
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
  u64 first;
  u64 second;
  float share;

  __device__ Between(u32 position, u32 inputs, u32 outputs, u64 stride) {
    const float centre = fmaxf(float(inputs) / outputs * (position + 0.5f) - 0.5f, 0.f);
    const u32 before = min(u32(centre), inputs - 1);
    first = before * stride;
    second = min(before + 1, inputs - 1) * stride;
    share = centre - before;
  }

  __device__ float mix(float one, float other) const { return (1 - share) * one + share * other; }
};

extern "C" __global__ void __launch_bounds__(THREADS)
    resize(const __grid_constant__ Images images, const Element* __restrict__ input, Element* __restrict__ output) {
  const u32 image = blockIdx.x / images.blocks_per_image;
  const u32 pixel = blockIdx.x % images.blocks_per_image * THREADS + threadIdx.x;
  const u32 row = pixel / images.output_width, column = pixel % images.output_width;
  if (row >= images.output_height) return;
  const Between down(row, images.height, images.output_height, images.input_strides[2]);
  const Between across(column, images.width, images.output_width, images.input_strides[3]);
  input += image * images.input_strides[0];
  output += image * images.output_strides[0] + row * images.output_strides[2] + column * images.output_strides[3];

  for (u32 channel = 0; channel < images.channels; ++channel, input += images.input_strides[1]) {
    const Element *upper = input + down.first, *lower = input + down.second;
    output[channel * images.output_strides[1]] =
        narrowed(down.mix(across.mix(widened(upper[across.first]), widened(upper[across.second])),
                          across.mix(widened(lower[across.first]), widened(lower[across.second]))));
  }
}
