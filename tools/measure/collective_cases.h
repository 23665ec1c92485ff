// Each collective as `bench` runs it: its buffers, its call, and the result that it must give.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "fusecomm.h"

namespace fusecomm::tools {

struct CaseSetting {
  fusecomm_comm* comm;
  int rank;
  int size;
  int root;
  fusecomm_dtype dtype;
  fusecomm_op op;
  const fusecomm_call_options* options;
  int window;  // Messages in flight in the test of bandwidth.
};

// Counts and offsets are in elements.
struct CollectiveCase {
  // A stretch of `out` that must equal a stretch of one rank's `in`, or of all of them reduced.
  struct Stretch {
    size_t out_offset;
    size_t count;
    std::optional<int> source;
    size_t in_offset;
  };

  size_t count = 0;        // nccl-tests' "count" column: one part, where there are parts.
  size_t total_count = 0;  // Its "size" column: the whole buffer.
  double bus_factor = 1;   // Bus bandwidth over algorithm bandwidth.
  bool reduces = false;
  bool has_root = false;
  // Between two ranks. Its call blocks, gives no request, and counts as `transfers` calls.
  bool is_round_trip = false;
  int transfers = 1;
  size_t in_count = 0;
  size_t out_count = 0;
  // Where `in` and `out` lie in one buffer when it works in place, if it can.
  std::optional<std::pair<size_t, size_t>> in_place;
  std::vector<Stretch> expected;
  std::function<fusecomm_status(const void* in, void* out, fusecomm_request** request)> call;
};

// Makes the case for about `count` elements in the whole buffer.
using CaseMaker = CollectiveCase (*)(const CaseSetting& setting, size_t count);

// Named as in nccl-tests or the OSU benchmarks; case, "-" and "_" do not matter. Null for an
// unknown name.
CaseMaker FindCollectiveCase(std::string_view name);
// Our spelling of such a name, or nothing.
std::string_view UsualName(std::string_view name);
std::string CollectiveNames();

}  // namespace fusecomm::tools
