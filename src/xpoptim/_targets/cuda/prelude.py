"""The C++ that every kernel starts with. The macros and the structs come before it."""

PRELUDE = """
typedef unsigned short Bits;
typedef signed char Byte;
#define KERNEL(name, argument, ...) \\
    extern "C" __global__ void __VA_ARGS__ name(const __grid_constant__ argument)
#define INLINE __device__ __forceinline__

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

// `get` and `put` move so many words of 32 bits in one access, whose address is a multiple of that.
#ifdef __CUDACC_RTC__  // left to itself, the compiler splits some of these
template <int COUNT> INLINE void get(const void* from, unsigned* w) {
    if constexpr (COUNT == 1)
        asm volatile("ld.global.u32 %0, [%1];" : "=r"(w[0]) : "l"(from) : "memory");
    else if constexpr (COUNT == 2)
        asm volatile("ld.global.v2.u32 {%0, %1}, [%2];"
                     : "=r"(w[0]), "=r"(w[1]) : "l"(from) : "memory");
    else
        asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3]) : "l"(from) : "memory");
}
template <int COUNT> INLINE void put(void* to, const unsigned* w) {
    if constexpr (COUNT == 1)
        asm volatile("st.global.u32 [%0], %1;" :: "l"(to), "r"(w[0]) : "memory");
    else if constexpr (COUNT == 2)
        asm volatile("st.global.v2.u32 [%0], {%1, %2};"
                     :: "l"(to), "r"(w[0]), "r"(w[1]) : "memory");
    else
        asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};"
                     :: "l"(to), "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]) : "memory");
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
#else  // on a CPU, for tests, whose sanitizer checks the alignment
template <int COUNT> struct alignas(4 * COUNT) Access { unsigned at[COUNT]; };
template <int COUNT> INLINE void get(const void* from, unsigned* w) {
    for (int k = 0; k < COUNT; k++) w[k] = static_cast<const Access<COUNT>*>(from)->at[k];
}
template <int COUNT> INLINE void put(void* to, const unsigned* w) {
    for (int k = 0; k < COUNT; k++) static_cast<Access<COUNT>*>(to)->at[k] = w[k];
}
INLINE float from_float16(Bits x) { return bits_as<_Float16>(x); }
INLINE Bits to_float16(float x) { return bits_as<Bits>(_Float16(x)); }
#endif

// A thread takes a pack at a time, or only `n` of its elements, one by one.
template <class T> struct Pack { T at[LANES]; };
template <class T> struct Words {
    static constexpr int COUNT = sizeof(Pack<T>) / 4, AT_ONCE = COUNT < 4 ? COUNT : 4;
    unsigned at[COUNT];
};
template <class T> INLINE Words<T> load(const void* base, long long i) {
    const char* from = static_cast<const char*>(base) + i * sizeof(T);
    Words<T> words;
    #pragma unroll
    for (int k = 0; k < words.COUNT; k += 4) get<Words<T>::AT_ONCE>(from + 4 * k, words.at + k);
    return words;
}
template <class T> INLINE void store(void* base, long long i, Pack<T> pack) {
    char* to = static_cast<char*>(base) + i * sizeof(T);
    const Words<T> words = bits_as<Words<T>>(pack);
    #pragma unroll
    for (int k = 0; k < words.COUNT; k += 4) put<Words<T>::AT_ONCE>(to + 4 * k, words.at + k);
}
template <class T> INLINE Words<T> load_some(const void* base, long long i, int n) {
    const T* from = static_cast<const T*>(base) + i;
    Pack<T> pack;
    #pragma unroll
    for (int k = 0; k < LANES; k++) pack.at[k] = k < n ? from[k] : T(0);
    return bits_as<Words<T>>(pack);
}
template <class T> INLINE void store_some(void* base, long long i, int n, Pack<T> pack) {
    T* to = static_cast<T*>(base) + i;
    #pragma unroll
    for (int k = 0; k < LANES; k++) if (k < n) to[k] = pack.at[k];
}

// The blocks of 8 bits that start in a chunk. The last one of each line `lacks` some elements.
struct Blocks {
    long long first, first_element;
    unsigned count, per_line, place, lacks;  // `place` is that of the first in its line
};
INLINE Blocks find_blocks(long long start, long long stop, long long length) {
    if (start == stop) return {0, 0, 0, 1, 0, 0};
    const long long per_line = (length + BLOCK - 1) / BLOCK;
    const unsigned lacks = per_line * BLOCK - length;
    const long long first = (start + start / length * lacks + BLOCK - 1) / BLOCK;
    const long long end = (stop + stop / length * lacks + BLOCK - 1) / BLOCK;
    const long long line = first / per_line, ahead = (line + 1) * per_line - first;
    // The loop divides in 32 bits, to save registers. It has at most CHUNK blocks, so a line of
    // more may pass for a shorter one that ends as far ahead, or else after them all.
    const unsigned period = per_line <= CHUNK ? per_line : CHUNK + 1;
    const unsigned place = ahead < period ? period - ahead : 0;
    return {first, first * BLOCK - line * lacks, unsigned(end - first), period, place, lacks};
}

// So many neighbours in a warp share a block. One with no element stands at 0, which can be read.
constexpr int SHARERS = BLOCK / LANES;
struct Share { long long block, first; int count; };
INLINE Share take_share(const Blocks& blocks, unsigned number) {
    const unsigned place = blocks.place + number, lines = place / blocks.per_line;
    const bool ends_line = place + 1 == (lines + 1) * blocks.per_line;
    const int skipped = threadIdx.x % SHARERS * LANES;
    const int left = BLOCK - skipped - (ends_line ? int(blocks.lacks) : 0);
    if (number >= blocks.count || left <= 0) return {0, 0, 0};
    const unsigned offset = number * BLOCK - lines * blocks.lacks + skipped;
    return {blocks.first + number, blocks.first_element + offset, left < LANES ? left : LANES};
}
// All 32 threads of the warp must call this together.
INLINE unsigned largest_among_sharers(unsigned x) {
    #pragma unroll
    for (int distance = 1; distance < SHARERS; distance *= 2) {
        const unsigned other = __shfl_xor_sync(0xFFFFFFFF, x, distance);
        x = other > x ? other : x;
    }
    return x;
}

INLINE int owner_of_block(const Step& step) {
    int low = 0, high = step.tensor_count - 1;
    while (low < high) {
        const int middle = (low + high + 1) / 2;
        if (step.tensors[middle].first_block <= int(blockIdx.x)) low = middle;
        else high = middle - 1;
    }
    return low;
}
"""
