#include "pipeline/exchange.h"

#include "absl/container/inlined_vector.h"
#include "comm/groups/groups.h"

namespace fusecomm::pipeline {
namespace {

constexpr uint64_t kForwardTag = kFirstReservedTag + 1;
constexpr uint64_t kBackwardTag = kFirstReservedTag + 2;
constexpr uint64_t kLossTag = kFirstReservedTag + 3;
constexpr uint64_t kForwardHeaderTag = kFirstReservedTag + 16;
constexpr uint64_t kBackwardHeaderTag = kFirstReservedTag + 17;

bool IsSend(Direction direction) {
  return direction == Direction::kSendForward || direction == Direction::kSendBackward;
}
bool IsForward(Direction direction) { return direction <= Direction::kRecvForward; }

}  // namespace

absl::StatusOr<Exchange> Exchange::Create(std::shared_ptr<Communicator> comm,
                                          ExchangeOptions options) {
  const std::string label =
      absl::StrCat("fusecomm: exchange, overlap ", options.mode.overlap ? "on" : "off", ", batch ",
                   options.mode.batch ? "on" : "off", ", ", Name(options.location.memory));
  FUSECOMM_RETURN_IF_ERROR(comm->Run(Call{.label = label}));
  Exchange exchange(std::move(comm), std::move(options));
  FUSECOMM_ASSIGN_OR_RETURN(exchange.memory_, exchange.comm_->Open(exchange.location().memory));
  if (!exchange.has_tags() && !exchange.options_.mode.batch && exchange.comm_->size() > 1)
    FUSECOMM_RETURN_IF_ERROR(exchange.OpenChannels());
  return exchange;
}

// In one order on all ranks. A first message connects each channel now, while that may block the
// host.
absl::Status Exchange::OpenChannels() {
  FUSECOMM_ASSIGN_OR_RETURN(const std::shared_ptr<std::byte> token, memory_->Allocate(1));
  for (int earlier = 0; earlier < comm_->size() - (options_.wraps ? 0 : 1); ++earlier) {
    const int later = (earlier + 1) % comm_->size();
    if (comm_->rank() != earlier && comm_->rank() != later) continue;
    for (const bool forward : {true, false}) {
      const std::array members = {forward ? earlier : later, forward ? later : earlier};
      const bool sends = comm_->rank() == members[0];
      std::shared_ptr<Communicator>& channel = channels_[(forward ? 0 : 2) + (sends ? 0 : 1)];
      FUSECOMM_ASSIGN_OR_RETURN(channel, CreateGroup(*comm_, members, GroupSettings(*comm_)));
      const Message first{.is_send = sends, .peer = sends ? 1 : 0, .data = token.get(), .count = 1};
      FUSECOMM_RETURN_IF_ERROR(channel->Run({&first, 1}, {.location = options_.location}));
    }
  }
  return absl::OkStatus();
}

Message Exchange::ToNeighbour(const Transfer& transfer) const {
  const bool sends = IsSend(transfer.direction);
  const int distance = sends == IsForward(transfer.direction) ? 1 : comm_->size() - 1;
  return {.is_send = sends,
          .peer = (comm_->rank() + distance) % comm_->size(),
          .data = transfer.data,
          .count = transfer.bytes,
          .receipt = transfer.receipt,
          .allocator = transfer.allocator};
}

Message Exchange::MessageOf(const Transfer& transfer) const {
  Message message = ToNeighbour(transfer);
  if (channels_[static_cast<size_t>(transfer.direction)] != nullptr)
    message.peer = message.is_send ? 1 : 0;
  if (has_tags()) message.tag = IsForward(transfer.direction) ? kForwardTag : kBackwardTag;
  return message;
}

absl::StatusOr<RequestPtr> Exchange::PostHeader(const Transfer& transfer) {
  Message message = ToNeighbour(transfer);
  message.tag = IsForward(transfer.direction) ? kForwardHeaderTag : kBackwardHeaderTag;
  return comm_->Start({&message, 1}, {});
}

absl::Status Exchange::Post(std::span<const Transfer> transfers, std::span<RequestPtr> requests) {
  for (const Transfer& transfer : transfers) {
    FUSECOMM_RETURN_IF_ERROR(
        ValidateBuffer("the buffer", transfer.data, transfer.bytes, DType::kUint8));
  }
  const auto start = [this](Communicator& comm, std::span<const Message> messages) {
    absl::StatusOr<RequestPtr> request = comm.Start(messages, {.location = options_.location});
    return request.ok() && options_.link ? options_.link(*request) : request;
  };
  if (options_.mode.batch) {
    absl::InlinedVector<Message, 4> messages;
    // Forward first: with two stages and no tags, only the order tells the directions apart.
    for (const bool forward : {true, false}) {
      for (const Transfer& transfer : transfers) {
        if (IsForward(transfer.direction) == forward) messages.push_back(MessageOf(transfer));
      }
    }
    FUSECOMM_ASSIGN_OR_RETURN(const RequestPtr all, start(*comm_, messages));
    std::ranges::fill(requests, all);
  }
  for (size_t i = 0; i < transfers.size() && !options_.mode.batch; ++i) {
    const std::shared_ptr<Communicator>& channel =
        channels_[static_cast<size_t>(transfers[i].direction)];
    FUSECOMM_ASSIGN_OR_RETURN(requests[i], start(channel != nullptr ? *channel : *comm_,
                                                 std::array{MessageOf(transfers[i])}));
  }
  absl::Status status;
  for (size_t i = 0; i < requests.size() && !options_.mode.overlap; ++i)
    status.Update(requests[i]->Await(options_.location.stream));
  return status;
}

void Exchange::Abort(std::string_view reason) {
  comm_->Abort(reason);
  for (const std::shared_ptr<Communicator>& channel : channels_) {
    if (channel != nullptr)
      channel->Abort(absl::StrCat("in the pipeline, that is rank ", comm_->rank(), ": ", reason));
  }
}

absl::StatusOr<RequestPtr> RelayLoss(Communicator& comm, int holder, double* loss,
                                     bool evaluation) {
  const int last = comm.size() - 1;
  if (evaluation) {
    return comm.Start(Call{.collective = Collective::kBroadcast,
                           .dtype = DType::kFloat64,
                           .root = holder,
                           .in = loss,
                           .out = loss,
                           .count = 1,
                           .label = "fusecomm: loss"});
  }
  if (last == 0 || (comm.rank() != 0 && comm.rank() != last))
    return Promise::Resolved(comm.runtime()->engine());
  return comm.Start(
      std::array{comm.rank() == holder ? Message::Send(loss, sizeof(*loss), last - holder, kLossTag)
                                       : Message::Recv(loss, sizeof(*loss), holder, kLossTag)},
      {});
}

}  // namespace fusecomm::pipeline
