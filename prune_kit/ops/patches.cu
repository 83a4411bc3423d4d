// im2col. A block takes one image, a tile of channels and a run of output positions. A thread keeps VECTOR
// neighbouring positions, and writes them for every tap and channel. Values are copied as bits of type ELEMENT.

struct Geometry {
  u64 image_stride, channel_stride, row_stride, column_stride;
  u32 channels, height, width;
  u32 kernel_h, kernel_w, stride_h, stride_w, pad_h, pad_w, dilation_h, dilation_w;
  u32 output_w, positions;
  u32 lanes;  // threads along the positions; the rest of the block spreads over channels
  u32 tile_channels, channel_tiles, position_tiles;
  u32 stage_w, stage_plane;  // the lengths of a row and of a channel in shared memory
};

struct alignas(VECTOR * sizeof(ELEMENT)) Vector {
  ELEMENT values[VECTOR];
};

constexpr int LOADS_IN_FLIGHT = 8;

// y and x count from the padding's corner. Left of the image or above it, the subtraction wraps to a large number.
__device__ ELEMENT padded(const Geometry& g, const ELEMENT* input, u32 channel, u32 y, u32 x) {
  y -= g.pad_h;
  x -= g.pad_w;
  const ELEMENT* source = input + channel * g.channel_stride + y * g.row_stride + x * g.column_stride;
  return y < g.height && x < g.width ? __ldg(source) : ELEMENT{};
}

// Copies the padded rows from `top` on into shared memory, reading in the order of the input's layout.
__device__ void fill_stage(const Geometry& g, const ELEMENT* input, ELEMENT* stage, u32 channels, u32 top, u32 rows) {
  const bool channels_last = g.channel_stride < g.column_stride;
  const u32 pixels = rows * g.stage_w, count = channels * pixels, inner = channels_last ? channels : pixels;
  for (u32 start = threadIdx.x; start < count; start += LOADS_IN_FLIGHT * THREADS) {
    ELEMENT values[LOADS_IN_FLIGHT];
    u32 targets[LOADS_IN_FLIGHT];
#pragma unroll
    for (int i = 0; i < LOADS_IN_FLIGHT; ++i) {
      const u32 index = min(start + i * THREADS, count - 1), slow = index / inner, fast = index % inner;
      const u32 channel = channels_last ? fast : slow, pixel = channels_last ? slow : fast;
      values[i] = padded(g, input, channel, top + pixel / g.stage_w, pixel % g.stage_w);
      targets[i] = channel * g.stage_plane + pixel;
    }
#pragma unroll
    for (int i = 0; i < LOADS_IN_FLIGHT; ++i) {
      if (start + i * THREADS < count) stage[targets[i]] = values[i];
    }
  }
  __syncthreads();
}

extern "C" __global__ void __launch_bounds__(THREADS)
    im2col(const __grid_constant__ Geometry g, const ELEMENT* input, ELEMENT* output) {
  extern __shared__ ELEMENT stage[];
  // Neighbouring blocks take neighbouring channels, which share cache lines in NHWC.
  const u32 first_channel = blockIdx.x % g.channel_tiles * g.tile_channels;
  const u32 first_position = blockIdx.x / g.channel_tiles % g.position_tiles * g.lanes * VECTOR;
  const u64 image = blockIdx.x / g.channel_tiles / g.position_tiles;
  const u32 channels = min(g.tile_channels, g.channels - first_channel);
  const u32 top = first_position / g.output_w * g.stride_h;
  input += image * g.image_stride + first_channel * g.channel_stride;

  if (STAGED) {
    const u32 last_position = min(first_position + g.lanes * VECTOR, g.positions) - 1;
    const u32 bottom = last_position / g.output_w * g.stride_h + (g.kernel_h - 1) * g.dilation_h;
    fill_stage(g, input, stage, channels, top, bottom - top + 1);
  }

  const u32 position = first_position + threadIdx.x % g.lanes * VECTOR;
  const u32 own_channel = threadIdx.x / g.lanes, channel_step = THREADS / g.lanes;
  if (position >= g.positions || own_channel >= channel_step) return;
  u32 ys[VECTOR], xs[VECTOR];
#pragma unroll
  for (int i = 0; i < VECTOR; ++i) {
    ys[i] = (position + i) / g.output_w * g.stride_h;
    xs[i] = (position + i) % g.output_w * g.stride_w;
  }
  const u64 channel_length = u64(g.kernel_h) * g.kernel_w * g.positions;
  output += (image * g.channels + first_channel) * channel_length + position;
  for (u32 r = 0; r < g.kernel_h; ++r) {
    for (u32 s = 0; s < g.kernel_w; ++s, output += g.positions) {
#pragma unroll 4
      for (u32 channel = own_channel; channel < channels; channel += channel_step) {
        Vector vector;
#pragma unroll
        for (int i = 0; i < VECTOR; ++i) {
          const u32 y = ys[i] + r * g.dilation_h, x = xs[i] + s * g.dilation_w;
          vector.values[i] =
              STAGED ? stage[channel * g.stage_plane + (y - top) * g.stage_w + x] : padded(g, input, channel, y, x);
        }
        *reinterpret_cast<Vector*>(output + channel * channel_length) = vector;
      }
    }
  }
}
