#include "comm/backend/comparison.h"

#include "comm/core/signature.h"

namespace fusecomm {

Comparison::Comparison(Operation& original, int rank)
    : rank_(rank), options_{.timeout = original.options->timeout} {
  constexpr uint64_t kOutlineTag = kFirstReservedTag + 4;
  stands_for = &original;
  options = &options_;
  if (original.call != nullptr) {
    if (HasPairwiseCounts(original.call->collective)) {
      announced_counts_.resize(original.call->counts.size());
      call_ = {.collective = Collective::kAllToAll,
               .dtype = DType::kUint64,
               .in = original.call->counts.data(),
               .out = announced_counts_.data(),
               .count = 1};
    }
    call_.stands_for = original.call;
    call = &call_;
  }
  outlines_.reserve(original.transfers.size());
  for (const Transfer& transfer : original.transfers) {
    const Message& message = transfer.message;
    Outline& outline = outlines_.emplace_back(
        Outline{message.bytes(), message.tag, static_cast<uint64_t>(message.dtype)});
    transfers_.push_back({{message.is_send, message.peer, kOutlineTag, &outline, sizeof(outline)}});
  }
  transfers = transfers_;
}

absl::Status Comparison::CheckCounts() const {
  for (int peer = 0; peer < std::ssize(announced_counts_); ++peer) {
    const size_t expected = stands_for->call->recv_counts[peer];
    if (announced_counts_[peer] != expected)
      return DescribePairMismatch(*stands_for->call, sequence, peer, announced_counts_[peer], rank_,
                                  expected);
  }
  return absl::OkStatus();
}

absl::Status Comparison::CheckMessages() const {
  for (size_t i = 0; i < outlines_.size(); ++i) {
    const Message& own = stands_for->transfers[i].message;
    const Outline& sent = outlines_[i];
    if (sent.tag != own.tag) {
      return Mismatch("rank ", own.peer, " sends tag ", sent.tag, " to rank ", rank_,
                      ", whose recv has tag ", own.tag,
                      "; on a GPU, sends and recvs meet in order, whatever their tags");
    }
    if (sent.bytes != own.bytes()) {
      return Mismatch("rank ", own.peer, " sends ", sent.bytes, " bytes to rank ", rank_,
                      ", whose recv has ", own.bytes(), "; on a GPU the two must be equal");
    }
    const auto dtype = static_cast<DType>(sent.dtype);
    FUSECOMM_RETURN_IF_ERROR(CheckFit(own, *stands_for->options, own.peer, rank_,
                                      IsValid(dtype) ? dtype : DType::kUint8, sent.bytes));
  }
  return absl::OkStatus();
}

absl::Status Comparison::Conclude() {
  FUSECOMM_RETURN_IF_ERROR(CheckCounts());
  FUSECOMM_RETURN_IF_ERROR(CheckMessages());
  stands_for->gate->Open();
  return absl::OkStatus();
}

}  // namespace fusecomm
