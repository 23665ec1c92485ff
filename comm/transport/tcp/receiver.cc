#include "comm/transport/tcp/receiver.h"

#include <cstring>

namespace fusecomm::tcp {
namespace {

constexpr size_t kMaxControlBytes = 256 * kMiB;
constexpr size_t kMostSpareBuffers = 8;

absl::Status Malformed(std::string_view what) { return Error(absl::StatusCode::kDataLoss, what); }

}  // namespace

std::deque<Receiver::Posted>::iterator Receiver::Find(Channel channel) {
  return std::ranges::find(posted_, channel, &Posted::channel);
}

absl::StatusOr<std::span<std::byte>> Receiver::Claim(const FragmentHeader& header) {
  std::span<std::byte>& room = Find(header.channel)->room;
  if (header.bytes > room.size()) return Malformed("a message is longer than its recv");
  return std::exchange(room, room.subspan(header.bytes)).first(header.bytes);
}

void Receiver::Complete(Channel channel) {
  const auto recv = Find(channel);
  recv->outstanding->NoteSuccess();
  if (CarriesCollectives(channel)) --collective_transfers_;
  posted_.erase(recv);
}

absl::Status Receiver::Deliver(Early early) {
  FUSECOMM_ASSIGN_OR_RETURN(const std::span<std::byte> target, Claim(early.header));
  std::copy_n(early.bytes.data(), target.size(), target.data());
  if (early.header.is_last != 0) Complete(early.header.channel);
  if (spare_.size() < kMostSpareBuffers) spare_.push_back(std::move(early.bytes));
  return absl::OkStatus();
}

absl::Status Receiver::Post(Channel channel, std::span<std::byte> target,
                            Outstanding& outstanding) {
  posted_.push_back({channel, target, &outstanding});
  ++outstanding.count;
  if (CarriesCollectives(channel)) ++collective_transfers_;
  for (auto next = early_.begin(); next != early_.end();) {
    if (next->header.channel != channel) {
      ++next;
      continue;
    }
    Early early = std::move(*next);
    next = early_.erase(next);
    early_bytes_ -= sizeof(Early) + early.header.bytes;
    const bool is_last = early.header.is_last != 0;
    FUSECOMM_RETURN_IF_ERROR(Deliver(std::move(early)));
    if (is_last) break;
  }
  return absl::OkStatus();
}

absl::Status Receiver::ChooseTarget() {
  if (header_.bytes > kMaxFragmentBytes) return Malformed("a fragment is too long");
  if (header_.channel == kControlChannel) {
    if (control_.size() > kMaxControlBytes) return Malformed("a control message is too long");
    control_.resize(control_.size() + header_.bytes);
    target_ = std::span(control_).last(header_.bytes);
    stage_ = Stage::kIntoControl;
  } else if (Find(header_.channel) != posted_.end()) {
    FUSECOMM_ASSIGN_OR_RETURN(target_, Claim(header_));
    stage_ = Stage::kIntoRecv;
  } else if (stage_ == Stage::kHeader) {
    stage_ = Stage::kUnmatched;  // For one turn: what came just before may lead to its recv.
  } else {
    if (!spare_.empty()) {
      arriving_ = std::move(spare_.back());
      spare_.pop_back();
    }
    arriving_.resize(std::max<size_t>(arriving_.size(), header_.bytes));
    target_ = std::span(arriving_).first(header_.bytes);
    stage_ = Stage::kIntoEarly;
  }
  return absl::OkStatus();
}

absl::Status Receiver::EndFragment(ControlSink on_control) {
  const Stage ended = std::exchange(stage_, Stage::kHeader);
  target_ = std::as_writable_bytes(std::span(&header_, 1));
  if (ended == Stage::kIntoEarly) {
    Early early{header_, std::exchange(arriving_, {})};
    if (Find(header_.channel) != posted_.end()) return Deliver(std::move(early));
    early_bytes_ += sizeof(Early) + header_.bytes;
    early_.push_back(std::move(early));
  } else if (header_.is_last != 0) {
    ended == Stage::kIntoRecv ? Complete(header_.channel) : on_control(std::exchange(control_, {}));
  }
  return absl::OkStatus();
}

absl::StatusOr<bool> Receiver::Fill(Source source, bool& worked) {
  while (!target_.empty()) {
    if (staged_.empty()) {
      const bool is_direct = target_.size() >= staging_.size();
      FUSECOMM_ASSIGN_OR_RETURN(const size_t bytes, source(is_direct ? target_ : staging_));
      if (bytes == 0) return false;
      worked = true;
      if (is_direct) {
        target_ = target_.subspan(bytes);
        continue;
      }
      staged_ = std::span(staging_).first(bytes);
    }
    const size_t bytes = std::min(staged_.size(), target_.size());
    std::memcpy(target_.data(), staged_.data(), bytes);
    staged_ = staged_.subspan(bytes);
    target_ = target_.subspan(bytes);
    worked = true;
  }
  return true;
}

// It stops after a fragment of data, which is best used while it is in the cache.
absl::StatusOr<bool> Receiver::Read(Source source, ControlSink on_control) {
  for (bool worked = false;;) {
    FUSECOMM_ASSIGN_OR_RETURN(const bool is_filled, Fill(source, worked));
    if (!is_filled) return worked;
    worked = true;
    if (stage_ == Stage::kHeader || stage_ == Stage::kUnmatched) {
      FUSECOMM_RETURN_IF_ERROR(ChooseTarget());
      if (stage_ == Stage::kUnmatched) return true;
    } else {
      const bool goes_on = stage_ == Stage::kIntoControl && !staged_.empty();
      FUSECOMM_RETURN_IF_ERROR(EndFragment(on_control));
      if (!goes_on) return true;
    }
  }
}

}  // namespace fusecomm::tcp
