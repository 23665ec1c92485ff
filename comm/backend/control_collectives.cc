#include "comm/backend/control_collectives.h"

#include <numeric>

#include "comm/core/signature.h"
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

absl::Status CompareCalls(ControlGroup& group, const Call& call, uint64_t sequence) {
  const Signature own{KeyOf(call, 0), DetailsOf(call)};
  std::vector<Signature> all(group.size());
  FUSECOMM_RETURN_IF_ERROR(group.Run(Call{.collective = Collective::kAllGather,
                                          .in = &own,
                                          .out = all.data(),
                                          .count = sizeof(own),
                                          .label = "fusecomm: a GPU call's signature"}));
  if (std::ranges::all_of(all, [&](const Signature& each) { return each.key == own.key; }))
    return absl::OkStatus();
  std::vector<int> ranks(group.size());
  std::iota(ranks.begin(), ranks.end(), 0);
  return DescribeMismatch(sequence, ranks, all);
}

absl::StatusOr<RequestPtr> CompareLengths(ControlGroup& group, Engine& engine,
                                          const Operation& batch) {
  constexpr uint64_t kLengthTag = kFirstReservedTag + 4;
  struct Length {
    Message message;
    size_t sent;
  };
  const auto lengths = std::make_shared<std::vector<Length>>();
  std::vector<Message> messages;
  lengths->reserve(batch.transfers.size());
  for (const Operation::Transfer& transfer : batch.transfers) {
    const Message& message = transfer.message;
    size_t& sent = lengths->emplace_back(message, message.bytes()).sent;
    messages.push_back({message.is_send, message.peer, kLengthTag, &sent, sizeof(sent)});
  }
  FUSECOMM_ASSIGN_OR_RETURN(const RequestPtr exchange,
                            group.Start(messages, {.timeout = batch.options->timeout}));
  const auto compared = std::make_shared<Promise>(engine);
  exchange->OnCompletion([compared, lengths, rank = group.rank()](absl::Status status) {
    for (const auto& [message, sent] : *lengths) {
      if (sent == message.bytes()) continue;
      status.Update(Mismatch("rank ", message.peer, " sends ", sent, " bytes to rank ", rank,
                             ", whose recv has ", message.bytes(),
                             "; on a GPU the two must be equal"));
    }
    compared->Resolve(status);
  });
  return compared;
}

}  // namespace fusecomm
