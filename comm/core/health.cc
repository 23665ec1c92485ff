#include "comm/core/health.h"

#include "absl/strings/str_cat.h"

namespace fusecomm {

std::string DescribeDeparture(int rank, Departure departure) {
  return absl::StrCat("rank ", rank,
                      departure == Departure::kClosed
                          ? " has destroyed the communicator"
                          : " is gone (it exited, was killed or cannot be reached)");
}

}  // namespace fusecomm
