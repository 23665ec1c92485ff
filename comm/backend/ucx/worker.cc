#include "comm/backend/ucx/worker.h"

#include <algorithm>

#include "comm/backend/ucx/whereabouts.h"
#include "comm/core/wire.h"

namespace fusecomm::ucx {
namespace {

constexpr size_t kLongestCopiedBytes = 8192;
constexpr ucp_tag_t kWholeTag = ~ucp_tag_t{0};

ucp_tag_t TagOf(Channel channel, int sender) { return channel << kSenderBits | sender; }

}  // namespace

absl::StatusOr<std::unique_ptr<Worker>> Worker::Create(std::shared_ptr<const Context> context) {
  FUSECOMM_RETURN_IF_ERROR(CheckResourcesToStart());
  const Api& api = context->api();
  const ucp_worker_params_t params{.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                   .thread_mode = UCS_THREAD_MODE_SERIALIZED};
  const std::vector<int> listening_before = ListeningSockets();
  ucp_worker_h handle = nullptr;
  FUSECOMM_RETURN_IF_ERROR(
      api.Check("create a worker", api.ucp_worker_create(context->handle(), &params, &handle)));
  std::unique_ptr<Worker> worker(new Worker(std::move(context), handle));

  ucp_worker_attr_t attributes{.field_mask = UCP_WORKER_ATTR_FIELD_THREAD_MODE |
                                             UCP_WORKER_ATTR_FIELD_ADDRESS};
  FUSECOMM_RETURN_IF_ERROR(
      api.Check("give its address", api.ucp_worker_query(handle, &attributes)));
  const std::string address(reinterpret_cast<const char*>(attributes.address),
                            attributes.address_length);
  api.ucp_worker_release_address(handle, attributes.address);
  if (attributes.thread_mode == UCS_THREAD_MODE_SINGLE) {
    return Unsupported(api.path, " cannot be used from more than one thread");
  }
  FUSECOMM_RETURN_IF_ERROR(
      api.Check("signal events", api.ucp_worker_get_efd(handle, &worker->event_fd_)));
  std::vector<int> own;
  std::ranges::set_difference(ListeningSockets(), listening_before, std::back_inserter(own));
  FUSECOMM_ASSIGN_OR_RETURN(Whereabouts whereabouts, OwnWhereabouts(own));
  worker->address_ = WireWriter().Text(address).Text(whereabouts.encoded).bytes();
  worker->liveness_socket_ = std::move(whereabouts.liveness_socket);
  own.insert(own.end(), {worker->event_fd_, worker->liveness_socket_.get()});
  worker->fork_guard_.emplace(std::move(own));
  return worker;
}

void Worker::Introduce(int rank, const std::vector<std::string>& addresses) {
  rank_ = rank;
  for (const std::string& address : addresses) {
    WireReader reader(address);
    const std::string_view of_worker = reader.Text();
    peers_.push_back({{api_, of_worker, reader.Text()}});
  }
}

void Worker::Connect(int peer) {
  Peer& other = peers_[peer];
  if (!other.connection.is_used() && !other.connection.Advance(worker_))
    connecting_.push_back(&other);
}

bool Worker::AdvanceConnections() {
  // A failed attempt takes a moment, and many must not keep the deadlines from being checked.
  const Time until = Now() + std::chrono::milliseconds(20);
  bool any_settled = false;
  auto next = connecting_.begin();
  while (next != connecting_.end() && Now() < until) {
    Peer& peer = **next++;
    if (!peer.connection.Advance(worker_)) continue;
    any_settled = true;
    for (Transfer* transfer : std::exchange(peer.held_back, {})) Issue(*transfer);
  }
  std::ranges::rotate(connecting_, next);
  std::erase_if(connecting_, [](const Peer* peer) { return peer->connection.is_settled(); });
  return any_settled;
}

absl::StatusOr<bool> Worker::Arm() {
  const ucs_status_t status = api_.ucp_worker_arm(worker_);
  if (status != UCS_ERR_BUSY) FUSECOMM_RETURN_IF_ERROR(api_.Check("wait for events", status));
  return status == UCS_OK;
}

Worker::Purpose Worker::PurposeOf(Channel channel) {
  return channel != kControlChannel && channel < BodyChannel(0) ? Purpose::kCollective
                                                                : Purpose::kMessage;
}

Worker::Transfer& Worker::Begin(int peer, Purpose purpose, Outstanding* outstanding) {
  if (spare_.empty()) spare_.emplace_back();
  in_flight_.splice(in_flight_.begin(), spare_, spare_.begin());
  Transfer& transfer = in_flight_.front();
  transfer = {this,    in_flight_.begin(),      &peers_[peer], outstanding, purpose,
              nullptr, std::move(transfer.copy)};
  if (outstanding != nullptr) ++outstanding->count;
  if (purpose == Purpose::kCollective) ++transfer.peer->collective_transfers;
  return transfer;
}

void Worker::Started(Transfer& transfer, ucs_status_ptr_t result) {
  if (!UCS_PTR_IS_PTR(result)) return End(transfer, UCS_PTR_STATUS(result));
  // Before 1.17, a recv may call back before it returns its request.
  if (transfer.ended) return api_.ucp_request_free(result);
  transfer.request = result;
}

void Worker::End(Transfer& transfer, ucs_status_t status) {
  transfer.ended = true;
  if (transfer.request != nullptr) api_.ucp_request_free(transfer.request);
  if (status != UCS_OK) transfer.peer->connection.NoteError(status);
  if (status == UCS_OK || transfer.purpose == Purpose::kFlush) {
    Outstanding* const outstanding = transfer.outstanding;
    if (outstanding != nullptr && --outstanding->count == 0 && outstanding->when_done != nullptr)
      outstanding->when_done->push_back(outstanding);
    if (transfer.purpose == Purpose::kCollective) --transfer.peer->collective_transfers;
  }
  spare_.splice(spare_.begin(), in_flight_, transfer.position);
}

ucp_request_param_t Worker::SendCallbackFor(Transfer& transfer) {
  return {.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA,
          .cb = {.send =
                     [](void*, ucs_status_t status, void* ended) {
                       auto& transfer = *static_cast<Transfer*>(ended);
                       transfer.worker->End(transfer, status);
                     }},
          .user_data = &transfer};
}

ucp_request_param_t Worker::RecvCallbackFor(Transfer& transfer) {
  return {.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA,
          .cb = {.recv =
                     [](void*, ucs_status_t status, const ucp_tag_recv_info_t*, void* ended) {
                       auto& transfer = *static_cast<Transfer*>(ended);
                       transfer.worker->End(transfer, status);
                     }},
          .user_data = &transfer};
}

void Worker::StartSend(Transfer& transfer, Channel channel, const void* data, size_t count,
                       ucp_datatype_t type) {
  transfer.send = {TagOf(channel, rank_), data, count, type};
  Issue(transfer);
}

void Worker::Issue(Transfer& transfer) {
  const Connection& connection = transfer.peer->connection;
  if (!connection.is_settled()) return transfer.peer->held_back.push_back(&transfer);
  if (connection.lost_at()) return End(transfer, UCS_ERR_UNREACHABLE);
  ucp_request_param_t params = SendCallbackFor(transfer);
  if (transfer.purpose == Purpose::kFlush)
    return Started(transfer, api_.ucp_ep_flush_nbx(connection.endpoint(), &params));
  const auto& [tag, data, count, type] = transfer.send;
  params.op_attr_mask |= UCP_OP_ATTR_FIELD_DATATYPE;
  params.datatype = type;
  if (data == transfer.copy.data()) params.op_attr_mask |= UCP_OP_ATTR_FLAG_FAST_CMPL;
  Started(transfer, api_.ucp_tag_send_nbx(connection.endpoint(), data, count, tag, &params));
}

void Worker::Send(int peer, Channel channel, const std::byte* data, size_t bytes,
                  Outstanding& outstanding) {
  if (bytes == 0) return;
  Connect(peer);
  sent_bytes_ += bytes;
  StartSend(Begin(peer, PurposeOf(channel), &outstanding), channel, data, bytes);
}

void Worker::Recv(int peer, Channel channel, std::byte* data, size_t bytes,
                  Outstanding& outstanding) {
  if (bytes == 0) return;
  Connect(peer);  // Only a connection can tell us of the sender's death.
  Transfer& transfer = Begin(peer, PurposeOf(channel), &outstanding);
  const ucp_request_param_t params = RecvCallbackFor(transfer);
  Started(transfer,
          api_.ucp_tag_recv_nbx(worker_, data, bytes, TagOf(channel, peer), kWholeTag, &params));
}

void Worker::Flush(int peer, Outstanding& outstanding) {
  if (ConnectionTo(peer).is_used()) Issue(Begin(peer, Purpose::kFlush, &outstanding));
}

void Worker::SendJoined(int peer, Channel channel, std::span<const std::byte> head,
                        std::span<const std::byte> rest, Outstanding* outstanding) {
  Connect(peer);
  Transfer& transfer = Begin(peer, PurposeOf(channel), outstanding);
  sent_bytes_ += head.size() + rest.size();
  transfer.copy.assign(head.begin(), head.end());
  if (outstanding != nullptr && rest.size() > kLongestCopiedBytes) {
    transfer.parts = {
        {{transfer.copy.data(), head.size()}, {const_cast<std::byte*>(rest.data()), rest.size()}}};
    return StartSend(transfer, channel, transfer.parts.data(), transfer.parts.size(),
                     ucp_dt_make_iov());
  }
  transfer.copy.insert(transfer.copy.end(), rest.begin(), rest.end());
  StartSend(transfer, channel, transfer.copy.data(), transfer.copy.size());
}

std::optional<Worker::ControlMessage> Worker::NextControlMessage() {
  ucp_tag_recv_info_t info;
  while (ucp_tag_message_h probed =
             api_.ucp_tag_probe_nb(worker_, TagOf(kControlChannel, 0), ~kSenderMask, 1, &info)) {
    IncomingMessage& message =
        incoming_.emplace_back(static_cast<int>(info.sender_tag & kSenderMask));
    message.bytes.resize(info.length);
    Transfer& transfer = Begin(message.sender, Purpose::kMessage, &message.outstanding);
    const ucp_request_param_t params = RecvCallbackFor(transfer);
    Started(transfer,
            api_.ucp_tag_msg_recv_nbx(worker_, message.bytes.data(), info.length, probed, &params));
  }
  // An unfinished message holds up the later ones of its sender alone.
  std::vector<int> held_up;
  for (auto message = incoming_.begin(); message != incoming_.end(); ++message) {
    if (std::ranges::find(held_up, message->sender) != held_up.end()) continue;
    if (message->outstanding.count > 0) {
      held_up.push_back(message->sender);
      continue;
    }
    const int sender = message->sender;
    last_message_ = std::move(message->bytes);
    incoming_.erase(message);
    return ControlMessage{sender, last_message_};
  }
  return std::nullopt;
}

void Worker::Close() {
  if (worker_ == nullptr) return;
  fork_guard_.reset();
  liveness_socket_ = {};  // First, so that a peer which loses its connection finds it closed.
  connecting_.clear();
  for (Peer& peer : peers_) peer.connection.Close();
  for (auto next = in_flight_.begin(); next != in_flight_.end();) {
    if (void* const request = (next++)->request)
      api_.ucp_request_cancel(worker_, request);  // May end it, and unlink it.
  }
  // Forced closes leave callbacks that destroying would trip over.
  for (const Time until = Now() + std::chrono::milliseconds(200); Progress() && Now() < until;) {
  }
  for (Transfer& transfer : in_flight_) {
    if (transfer.request != nullptr)
      api_.ucp_request_free(std::exchange(transfer.request, nullptr));
  }
  api_.ucp_worker_destroy(std::exchange(worker_, nullptr));
}

absl::Status ReadRoutes(std::shared_ptr<const Context> context) {
  FUSECOMM_ASSIGN_OR_RETURN(const std::unique_ptr<Worker> worker,
                            Worker::Create(std::move(context)));
  worker->Introduce(0, {worker->address()});
  worker->Connect(0);
  return absl::OkStatus();
}

}  // namespace fusecomm::ucx
