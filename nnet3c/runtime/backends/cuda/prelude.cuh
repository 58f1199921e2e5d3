// Types and device functions that all generated kernels share. It includes no header, so NVRTC
// alone compiles it.

// One stream's run of a chunk: the base address of each space, and the iteration of the loop.
struct Job { float *zeros, *slot, *scratch, *output; long long iteration; };
// The address of a row, relative to a Job. The two low bits of `space` select the base address. In
// a ring, the other bits give the row's step on iteration 0.
struct alignas(16) Entry { int offset, space, step_mask, step_size; };
struct Half { unsigned short bits; };
template <typename T, int N> struct alignas(N * sizeof(T)) Pack { T v[N]; };

#define INLINE __device__ __forceinline__
#define KERNEL(name, block_size) extern "C" __global__ void __launch_bounds__(block_size) name( \
    const Job* __restrict__ jobs, const Entry* __restrict__ table, \
    const float* __restrict__ parameters, void* buffer, unsigned row_count, unsigned stream_count)

#ifdef __CUDACC__
INLINE float to_float(Half x) {
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(x.bits));
  return result;
}
INLINE unsigned short to_half_bits(float x) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}
#else
INLINE float to_float(Half x) { return from_half_bits(x.bits); }
#endif
INLINE float to_float(float x) { return x; }

// Unlike fmaxf, it keeps NaN.
INLINE float maximum(float a, float b) { return a > b || a != a ? a : b; }
INLINE unsigned minimum(unsigned a, unsigned b) { return a < b ? a : b; }

INLINE float* locate_row(const Job& job, const Entry* entry) {
  const Entry e = *entry;
  float* const low = e.space & 1 ? job.slot : job.zeros;
  float* const high = e.space & 1 ? job.output : job.scratch;
  const int step = ((e.space >> 2) + (int)job.iteration) & e.step_mask;
  return (e.space & 2 ? high : low) + (e.offset + step * e.step_size);
}

template <int N, typename T> INLINE Pack<float, N> load(const T* source) {
  const Pack<T, N> stored = *(const Pack<T, N>*)source;
  Pack<float, N> x;
  #pragma unroll
  for (int i = 0; i < N; ++i) x.v[i] = to_float(stored.v[i]);
  return x;
}

template <int N> INLINE void store(float* target, const Pack<float, N>& x) {
  if constexpr (N == 1) {
    *target = x.v[0];
  } else {  // NVRTC splits some plain 16-byte stores into four, but not __stwb.
    __stwb((float4*)target, float4{x.v[0], x.v[1], x.v[2], x.v[3]});
  }
}

template <int N> INLINE void store(Half* target, const Pack<float, N>& x) {
  Pack<Half, N> stored;
  #pragma unroll
  for (int i = 0; i < N; ++i) stored.v[i].bits = to_half_bits(x.v[i]);
  *(Pack<Half, N>*)target = stored;
}

template <int N> INLINE Pack<float, N> add(Pack<float, N> x, Pack<float, N> y, float scale = 1) {
  #pragma unroll
  for (int i = 0; i < N; ++i) x.v[i] += scale * y.v[i];
  return x;
}

// The sum or the maximum over GROUP_SIZE threads. A group larger than a warp is the whole block.
template <int GROUP_SIZE, bool IS_SUM> INLINE float reduce_group(float x) {
  #pragma unroll
  for (int offset = (GROUP_SIZE < 32 ? GROUP_SIZE : 32) / 2; offset; offset /= 2) {
    const float other = __shfl_xor_sync(0xffffffffu, x, offset);
    x = IS_SUM ? x + other : maximum(x, other);
  }
  if constexpr (GROUP_SIZE > 32) {
    __shared__ float warp_results[GROUP_SIZE / 32];
    if (threadIdx.x % 32 == 0) warp_results[threadIdx.x / 32] = x;
    __syncthreads();
    x = warp_results[0];
    for (int w = 1; w < GROUP_SIZE / 32; ++w) x = IS_SUM ? x + warp_results[w] : maximum(x, warp_results[w]);
    __syncthreads();
  }
  return x;
}

// Sums each of N values over a warp, and returns sum number lane / (32 / N). Lanes exchange half
// of their values at each level, so 32 sums take 31 shuffles instead of 160.
template <int N, int OFFSET = 16> INLINE float reduce_scatter(float* v) {
  if constexpr (OFFSET == 0) {
    return v[0];
  } else if constexpr (N == 1) {
    return reduce_group<2 * OFFSET, true>(v[0]);
  } else {
    const bool is_upper = threadIdx.x & OFFSET;
    #pragma unroll
    for (int i = 0; i < N / 2; ++i) {
      const float low = v[i], high = v[i + N / 2];
      v[i] = (is_upper ? high : low) + __shfl_xor_sync(0xffffffffu, is_upper ? low : high, OFFSET);
    }
    return reduce_scatter<N / 2, OFFSET / 2>(v);
  }
}

// A group of threads copies a row. Each loads four values before it stores any, to hide latency.
template <int GROUP_SIZE> INLINE void copy_row(float* target, const float* source, unsigned width, unsigned rank) {
  for (unsigned c = rank; c < width; c += 4 * GROUP_SIZE) {
    float x[4];
    #pragma unroll
    for (int u = 0; u < 4; ++u) x[u] = source[minimum(c + u * GROUP_SIZE, width - 1)];
    #pragma unroll
    for (int u = 0; u < 4; ++u) if (c + u * GROUP_SIZE < width) target[c + u * GROUP_SIZE] = x[u];
  }
}

// target[i] = source[clip(first_row + i, 0, last_row)], for each i below row_count.
struct RowCopy { float* target; const float* source; long long first_row, last_row, row_count, width; };
struct CopyList { const RowCopy* copies; long long count; };

// Writes pushed rows into the streams' slots. blockIdx.x strides over the copies.
INLINE void copy_inputs(const CopyList list) {
  for (unsigned index = blockIdx.x; index < list.count; index += gridDim.x) {
    const RowCopy copy = list.copies[index];
    const unsigned width = copy.width, size = copy.row_count * width;
    #pragma unroll 4
    for (unsigned i = threadIdx.x; i < size; i += 256) {
      const long long row = copy.first_row + i / width;
      copy.target[i] = copy.source[(row < 0 ? 0 : row < copy.last_row ? row : copy.last_row) * width + i % width];
    }
  }
}

// The two lists lie immediately before the jobs.
KERNEL(copy_leading_inputs, 256) { copy_inputs(((const CopyList*)jobs)[-2]); }
KERNEL(copy_trailing_inputs, 256) { copy_inputs(((const CopyList*)jobs)[-1]); }
