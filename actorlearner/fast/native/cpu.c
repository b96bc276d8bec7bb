// All that differs between processors.

// A test may set LANES and REGISTERS, to run another processor's tiles on its own.
#ifndef LANES
#if defined(__AVX512F__)
#define LANES 16
#define REGISTERS 32
#elif defined(__AVX2__)
#define LANES 8
#define REGISTERS 16
#elif defined(__aarch64__)
#define LANES 4
#define REGISTERS 32
#else
#define LANES 4
#define REGISTERS 16
#endif
#endif

// These may be read from any address of a float.
typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef float Quad __attribute__((vector_size(16), aligned(4), may_alias));
typedef float Octet __attribute__((vector_size(32), aligned(4), may_alias));

// Picks entries of two vectors of a `type`. Those of the second are numbered on from those of the first.
#ifdef __clang__
#define SHUFFLE(type, a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
typedef int32_t QuadIndices __attribute__((vector_size(16)));
typedef int32_t OctetIndices __attribute__((vector_size(32)));
#define SHUFFLE(type, a, b, ...) __builtin_shuffle(a, b, (type##Indices){__VA_ARGS__})
#endif

#define INLINE static inline __attribute__((always_inline))
#define PRAGMA(words) _Pragma(#words)
#define SIMD PRAGMA(omp simd)
#define SIMD_SUM(...) PRAGMA(omp simd reduction(+ : __VA_ARGS__))
#define UNROLL PRAGMA(GCC unroll 8)

#if defined(__x86_64__)
#define FLUSH_DENORMALS 0x8040
INLINE uint64_t float_mode(void) { return __builtin_ia32_stmxcsr(); }
INLINE void set_float_mode(uint64_t mode) { __builtin_ia32_ldmxcsr((unsigned)mode); }
INLINE void spin(void) { __builtin_ia32_pause(); }
#elif defined(__aarch64__)
#define FLUSH_DENORMALS (1 << 24)
INLINE uint64_t float_mode(void) {
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}
INLINE void set_float_mode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode)); }
INLINE void spin(void) { __asm__ volatile("yield"); }
#else
#define FLUSH_DENORMALS 0
INLINE uint64_t float_mode(void) { return 0; }
INLINE void set_float_mode(uint64_t mode) { (void)mode; }
INLINE void spin(void) {}
#endif

// Makes this thread treat denormals as zero, and returns the mode to put back. The moments of a dead unit and the
// gradients of a sure policy decay into that range, where arithmetic is many times slower.
static uint64_t flush_denormals(void) {
    uint64_t mode = float_mode();
    set_float_mode(mode | FLUSH_DENORMALS);
    return mode;
}
