// Put in front of every kernel's source. No source includes a header, so NVRTC needs no toolkit.

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

#ifdef CAPACITY
// The work of one launch: each entry owns a run of consecutive blocks.
template <class Entry>
struct Table {
  u32 block_ends[CAPACITY];
  Entry entries[CAPACITY];

  // This block's entry, and the block's number within that entry.
  __device__ const Entry& find(u32& block) const {
    u32 low = 0, high = CAPACITY - 1, start = 0;
    while (low < high) {
      const u32 middle = (low + high) / 2, end = block_ends[middle];
      if (end <= blockIdx.x) {
        low = middle + 1;
        start = end;
      } else {
        high = middle;
      }
    }
    block = blockIdx.x - start;
    return entries[low];
  }
};
#endif

__device__ inline float from_bfloat16(u16 bits) { return __uint_as_float(u32(bits) << 16); }

__device__ inline float from_float16(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

__device__ inline float warp_sum(float value) {
  for (int distance = 16; distance > 0; distance /= 2) value += __shfl_xor_sync(0xffffffffu, value, distance);
  return value;
}
