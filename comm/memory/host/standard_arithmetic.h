// The processor's default floating-point mode, for the length of a scope.
#pragma once

#include <cstdint>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace fusecomm::kernels {

// A thread that flushes subnormals or rounds another way would get other bits than its peers.
class StandardArithmetic {
 public:
  StandardArithmetic() {
    if (unusual()) Write(saved_ & ~kModeBits);
  }
  ~StandardArithmetic() {
    if (unusual()) Write(saved_);
  }

 private:
#if defined(__x86_64__)
  static constexpr uint64_t kModeBits = 0xe040;  // Flush to zero, rounding, subnormals are zero.
  static uint64_t Read() { return _mm_getcsr(); }
  static void Write(uint64_t control) { _mm_setcsr(control); }
#elif defined(__aarch64__)
  // The other float16 format, default NaN, flush to zero, rounding, flush float16, and FEAT_AFP's.
  static constexpr uint64_t kModeBits = 0x7c80007;
  static uint64_t Read() { return __builtin_aarch64_get_fpcr64(); }
  static void Write(uint64_t control) { asm volatile("msr fpcr, %0" : : "r"(control) : "memory"); }
#else
#error "fusecomm knows the floating-point modes of x86-64 and aarch64 only"
#endif

  bool unusual() const { return (saved_ & kModeBits) != 0; }

  uint64_t saved_ = Read();
};

}  // namespace fusecomm::kernels
