"""The C++ that every kernel starts with. The macros and the structs come before it."""

PRELUDE = """
typedef unsigned short Bits;
typedef signed char Byte;
#define KERNEL(name) extern "C" __global__ void name(const __grid_constant__ Launch launch)
#define INLINE __device__ __forceinline__

// A block is gone through twice, first for its scale. If the compiler saw that both start from the
// same codes, it would keep all that lies between, which is more than the registers hold.
INLINE int read_anew(int code) {
    asm volatile("" : "+r"(code));
    return code;
}

template <class To, class From> INLINE To bits_as(From x) {
    To y;
    memcpy(&y, &x, sizeof y);
    return y;
}
INLINE float from_bfloat16(Bits x) { return bits_as<float>(unsigned(x) << 16); }
INLINE Bits to_bfloat16(float x) {
    const unsigned bits = bits_as<unsigned>(x);
    return x != x ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}
struct alignas(16) Wide { unsigned x, y, z, w; };
#ifdef __CUDACC_RTC__
INLINE void put(Wide* to, Wide v) {  // left to itself, the compiler splits some of these stores
    asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};"
                 :: "l"(to), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w) : "memory");
}
INLINE float from_float16(Bits x) {
    float y;
    asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x));
    return y;
}
INLINE Bits to_float16(float x) {
    Bits y;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y) : "f"(x));
    return y;
}
#else  // on a CPU, for tests
INLINE void put(Wide* to, Wide v) { *to = v; }
INLINE float from_float16(Bits x) { return bits_as<_Float16>(x); }
INLINE Bits to_float16(float x) { return bits_as<Bits>(_Float16(x)); }
#endif

// A thread takes LANES elements at a time: `n` of them at a tensor's end.
template <class T> struct alignas(16) Pack { T at[LANES]; };
template <class T> INLINE Pack<T> load(const void* base, long long i, int n, bool whole) {
    const T* from = static_cast<const T*>(base) + i;
    if (whole) return *reinterpret_cast<const Pack<T>*>(from);
    Pack<T> pack;
    #pragma unroll
    for (int k = 0; k < LANES; k++) pack.at[k] = k < n ? from[k] : T(0);
    return pack;
}
template <class T> INLINE void store(void* base, long long i, int n, bool whole, Pack<T> pack) {
    T* to = static_cast<T*>(base) + i;
    if (whole) {
        struct Parts { Wide at[sizeof pack / 16]; };
        const Parts parts = bits_as<Parts>(pack);
        #pragma unroll
        for (int k = 0; k < sizeof pack / 16; k++)
            put(reinterpret_cast<Wide*>(to) + k, parts.at[k]);
        return;
    }
    #pragma unroll
    for (int k = 0; k < LANES; k++) if (k < n) to[k] = pack.at[k];
}
INLINE int owner_of_block(const Launch& launch) {
    int low = 0, high = launch.tensor_count - 1;
    while (low < high) {
        const int middle = (low + high + 1) / 2;
        if (launch.tensors[middle].first_block <= int(blockIdx.x)) low = middle;
        else high = middle - 1;
    }
    return low;
}
"""
