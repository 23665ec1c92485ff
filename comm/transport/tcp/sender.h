// The messages that wait to go out on one connection.
#pragma once

#include <deque>
#include <span>
#include <vector>

#include "comm/security/tls_stream.h"
#include "comm/transport/tcp/fragment.h"

namespace fusecomm::tcp {

class Sender {
 public:
  // As Transport::SendJoined().
  void Add(Channel channel, std::span<const std::byte> head, std::span<const std::byte> rest,
           Outstanding* outstanding);

  // Returns whether any bytes moved. A message succeeds once the kernel has all of it, since this
  // rank may then stop calling.
  absl::StatusOr<bool> Write(TlsStream& stream);

  bool empty() const { return control_.empty() && data_.empty(); }
  size_t collective_transfers() const { return collective_transfers_; }

 private:
  struct Message {
    Channel channel;
    std::vector<std::byte> head;
    std::span<const std::byte> rest;
    Outstanding* outstanding;
    size_t sent = 0;  // In whole fragments.

    size_t size() const { return head.size() + rest.size(); }
  };

  void BeginFragment();
  void EndFragment();

  std::deque<Message> control_;  // These go first.
  std::deque<Message> data_;
  std::vector<std::byte> spare_head_;
  size_t collective_transfers_ = 0;

  // The fragment that is on its way: whose it is, and what is left of its three parts.
  std::deque<Message>* queue_ = nullptr;
  FragmentHeader header_{};
  std::array<TlsStream::Bytes, 3> parts_;
};

}  // namespace fusecomm::tcp
