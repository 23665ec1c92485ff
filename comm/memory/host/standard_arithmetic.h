// The processor's default floating-point mode, for the length of a scope.
#pragma once

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace fusecomm::kernels {

// A thread that flushes subnormals or rounds another way would get other bits than its peers.
class StandardArithmetic {
#if defined(__x86_64__)
 public:
  StandardArithmetic() {
    if (unusual()) _mm_setcsr(saved_ & ~kModeBits);
  }
  ~StandardArithmetic() {
    if (unusual()) _mm_setcsr(saved_);
  }

 private:
  static constexpr unsigned kModeBits = 0xe040;  // Flush to zero, rounding, subnormals are zero.
  bool unusual() const { return (saved_ & kModeBits) != 0; }
  unsigned saved_ = _mm_getcsr();
#endif
};

}  // namespace fusecomm::kernels
