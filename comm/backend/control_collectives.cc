#include "comm/backend/control_collectives.h"

#include <numeric>

#include "comm/core/wire.h"

namespace fusecomm {

absl::StatusOr<std::vector<std::string>> GatherText(ControlGroup& group, std::string_view text) {
  const size_t length = text.size();
  std::vector<size_t> lengths(group.size());
  FUSECOMM_RETURN_IF_ERROR(group.Run(Call{.collective = Collective::kAllGather,
                                          .dtype = DType::kUint64,
                                          .in = &length,
                                          .out = lengths.data(),
                                          .count = 1}));
  std::string joined(std::reduce(lengths.begin(), lengths.end()), '\0');
  FUSECOMM_RETURN_IF_ERROR(group.Run(Call{.collective = Collective::kAllGather,
                                          .in = text.data(),
                                          .out = joined.data(),
                                          .counts = lengths}));
  std::vector<std::string> texts;
  size_t offset = 0;
  for (const size_t each : lengths) {
    texts.push_back(joined.substr(offset, each));
    offset += each;
  }
  return texts;
}

absl::StatusOr<std::string> BroadcastText(ControlGroup& group, std::string_view text, int root) {
  const auto broadcast = [&](void* data, size_t bytes) {
    return group.Run(Call{.collective = Collective::kBroadcast,
                          .root = root,
                          .in = data,
                          .out = data,
                          .count = bytes});
  };
  std::string shared(text);
  size_t length = shared.size();
  FUSECOMM_RETURN_IF_ERROR(broadcast(&length, sizeof(length)));
  shared.resize(length);
  FUSECOMM_RETURN_IF_ERROR(broadcast(shared.data(), length));
  return shared;
}

absl::Status ShareStatus(ControlGroup& group, const absl::Status& status) {
  int32_t failed = status.ok() ? group.size() : group.rank();
  FUSECOMM_RETURN_IF_ERROR(group.Run(Call{.collective = Collective::kAllReduce,
                                          .dtype = DType::kInt32,
                                          .op = Op::kMin,
                                          .in = &failed,
                                          .out = &failed,
                                          .count = 1,
                                          .label = "fusecomm: set-up"}));
  if (failed == group.size()) return absl::OkStatus();
  FUSECOMM_ASSIGN_OR_RETURN(const std::string encoded,
                            BroadcastText(group, WireWriter().Status(status).bytes(), failed));
  return WithContext(absl::StrCat("rank ", failed), WireReader(encoded).Status());
}

}  // namespace fusecomm
