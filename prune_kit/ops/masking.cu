// Stores zeros in many tensors wherever their masks are false. Tensors are never read, so two entries may mask the
// same one. Dimensions come innermost first, in the order of the tensor's memory.

struct Masked {
  char* tensor;
  const bool* mask;
  INDEX count;
  INDEX itemsize;
  INDEX sizes[RANK];
  INDEX strides[RANK];
  INDEX mask_strides[RANK];
};

template <class T>
__device__ void mask_tile(const Masked& entry, u32 block) {
  INDEX offsets[VALUES_PER_THREAD];
  u8 keep[VALUES_PER_THREAD];
#pragma unroll
  for (int i = 0; i < VALUES_PER_THREAD; ++i) {
    // Threads past the end repeat the last value, which spares a branch around the loads.
    INDEX rest = min((INDEX(block) * VALUES_PER_THREAD + i) * THREADS + threadIdx.x, entry.count - 1);
    INDEX mask_offset = 0;
    offsets[i] = 0;
#pragma unroll
    for (int d = 0; d < RANK; ++d) {
      const INDEX outer = d + 1 < RANK ? rest / entry.sizes[d] : 0;
      const INDEX position = rest - outer * entry.sizes[d];
      offsets[i] += position * entry.strides[d];
      mask_offset += position * entry.mask_strides[d];
      rest = outer;
    }
    keep[i] = __ldg(reinterpret_cast<const u8*>(entry.mask) + mask_offset);
  }
#pragma unroll
  for (int i = 0; i < VALUES_PER_THREAD; ++i) {
    if (!keep[i]) reinterpret_cast<T*>(entry.tensor)[offsets[i]] = 0;
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) apply_masks(const __grid_constant__ Table<Masked> table) {
  u32 block;
  const Masked entry = table.find(block);
  switch (entry.itemsize) {
    case 1: return mask_tile<u8>(entry, block);
    case 2: return mask_tile<u16>(entry, block);
    case 4: return mask_tile<u32>(entry, block);
    case 8: return mask_tile<u64>(entry, block);
  }
}
