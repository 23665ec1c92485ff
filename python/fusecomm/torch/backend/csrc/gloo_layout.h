// DDP's logger casts the backend of any group that is named "gloo" to ProcessGroupGloo, unchecked,
// and reads `options_->threads` (Logger::set_env_variables). Wherever a release has those two
// fields, this makes that a read of valid memory, which gives 1: we have one progress thread.
#pragma once

#include <array>

namespace fusecomm::pytorch {

// It must be the first member of a backend.
class GlooLayout {
 public:
  GlooLayout() { fields_.fill(kOptions.data()); }

 private:
  static constexpr std::array<int, 256> kOptions = [] {
    std::array<int, 256> ones{};
    ones.fill(1);
    return ones;
  }();

  std::array<const int*, 64> fields_;
};

}  // namespace fusecomm::pytorch
