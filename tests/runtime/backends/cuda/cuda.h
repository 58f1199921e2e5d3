// What generated kernels use of CUDA, so that g++ can compile the same source.
#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static  // Blocks run one after another.
#define __uint_as_float(x) __builtin_bit_cast(float, x)
#define __float_as_int(...) __builtin_bit_cast(int, __VA_ARGS__)

struct alignas(16) float4 { float x, y, z, w; };
inline void __stwb(float4* target, float4 x) { *target = x; }

struct Index { unsigned x; };
extern "C" {
extern Index threadIdx, blockIdx, gridDim;
void __syncthreads();
float __shfl_xor_sync(unsigned mask, float value, int offset);
float from_half_bits(unsigned short bits);
unsigned short to_half_bits(float x);
float sqrtf(float), expf(float), logf(float), tanhf(float);
}
