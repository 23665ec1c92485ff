// The first byte of an input chooses the parser, and the rest is its text.
#include "tests/fuzz/network.h"
#include "tools/input/safetensors.h"
#include "tools/input/tensor_table.h"
#include "tools/input/values.h"

namespace fusecomm {
namespace {

// Whatever a reader lets through, the planner takes or refuses.
void TryPlanning(const absl::StatusOr<std::vector<Tensor>>& tensors) {
  if (!tensors.ok()) return Require(!tensors.status().message().empty());
  const absl::StatusOr<Plan> plan = Plan::Create(*tensors, {.bucket_bytes = 1000, .shards = 3});
  Require(!tensors->empty() && (!plan.ok() || plan->buckets().size() <= tensors->size()));
}

void ReadWords(std::string_view text) {
  if (const auto bytes = tools::ParseBytes(text); bytes.ok())
    Require(tools::ParseBytes(std::to_string(*bytes)) == bytes);
  if (const auto count = tools::ParseCount(text); count.ok()) Require(*count >= 0);
  if (const auto dtype = tools::ParseDType(text); dtype.ok()) Require(IsValid(*dtype));
}

}  // namespace
}  // namespace fusecomm

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  using namespace fusecomm;
  if (size == 0) return 0;
  const std::string_view text(data + 1, size - 1);
  if (data[0] == 't') TryPlanning(tools::ParseTensorTable(text, "file"));
  if (data[0] == 's') {
    if (auto stored = tools::ParseSafetensorsHeader(text); stored.ok())
      TryPlanning(tools::SelectParameters(*std::move(stored), std::nullopt).tensors);
  }
  if (data[0] == 'a') FuzzAcceptor(text);
  if (data[0] == 'f') FuzzFrames(text);
  if (data[0] == 'c') FuzzConnection(text);
  if (data[0] == 'w') ReadWords(text);
  return 0;
}
