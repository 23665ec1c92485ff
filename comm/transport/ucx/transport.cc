#include "comm/transport/ucx/transport.h"

#include <algorithm>

#include "comm/core/wire.h"
#include "comm/transport/ucx/notices.h"

namespace fusecomm::ucx {
namespace {

constexpr size_t kLongestCopiedBytes = 8192;
constexpr ucp_tag_t kWholeTag = ~ucp_tag_t{0};

}  // namespace

UcxTransport::UcxTransport(std::shared_ptr<Context> context,
                           std::shared_ptr<tcp::TcpTransport> beside, ucp_worker_h worker)
    : context_(std::move(context)),
      api_(context_->api()),
      beside_(std::move(beside)),
      worker_(worker),
      tag_secret_(WireReader(beside_->endpoints().key.For("tags").bytes()).Number() &
                  ~kSenderMask) {}

absl::StatusOr<std::unique_ptr<UcxTransport>> UcxTransport::Create(
    std::shared_ptr<Context> context, std::shared_ptr<tcp::TcpTransport> beside) {
  FUSECOMM_RETURN_IF_ERROR(CheckResourcesToStart());
  const Api& api = context->api();
  const ucp_worker_params_t params{.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                   .thread_mode = UCS_THREAD_MODE_SERIALIZED};
  ucp_worker_h handle = nullptr;
  FUSECOMM_RETURN_IF_ERROR(
      api.Check("create a worker", api.ucp_worker_create(context->handle(), &params, &handle)));
  std::unique_ptr<UcxTransport> made(
      new UcxTransport(std::move(context), std::move(beside), handle));

  ucp_worker_attr_t attributes{.field_mask = UCP_WORKER_ATTR_FIELD_THREAD_MODE |
                                             UCP_WORKER_ATTR_FIELD_ADDRESS};
  FUSECOMM_RETURN_IF_ERROR(
      api.Check("give its address", api.ucp_worker_query(handle, &attributes)));
  made->address_.assign(reinterpret_cast<const char*>(attributes.address),
                        attributes.address_length);
  api.ucp_worker_release_address(handle, attributes.address);
  if (attributes.thread_mode == UCS_THREAD_MODE_SINGLE) {
    return Unsupported(api.path, " cannot be used from more than one thread");
  }
  if (!made->context_->polls()) {
    FUSECOMM_RETURN_IF_ERROR(
        api.Check("signal events", api.ucp_worker_get_efd(handle, &made->event_fd_)));
  }
  return made;
}

void UcxTransport::Introduce(int rank, std::vector<std::string> addresses) {
  rank_ = rank;
  for (std::string& address : addresses)
    peers_.push_back({this, static_cast<int>(peers_.size()), std::move(address)});
}

void UcxTransport::Peer::Lose(ucs_status_t status) {
  if (lost_at || status == UCS_ERR_CANCELED) return;
  lost_at = Now();
  fault = owner->api_.Explain(status);
}

std::string UcxTransport::FaultOf(int peer) const {
  if (beside_->LostAt(peer) || !peers_[peer].lost_at) return beside_->FaultOf(peer);
  return absl::StrCat("cannot be reached (UCX: ", peers_[peer].fault,
                      "; check the network, that UCX_NET_DEVICES names a device that reaches its "
                      "host, and that UCX_TLS leaves both ranks a transport in common)");
}

void UcxTransport::OpenEndpoint(Peer& peer) {
  const ucp_ep_params_t params{
      .field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                    UCP_EP_PARAM_FIELD_ERR_HANDLER,
      .address = reinterpret_cast<const ucp_address_t*>(peer.address.data()),
      .err_mode = UCP_ERR_HANDLING_MODE_PEER,
      .err_handler = {.cb = [](void* lost, ucp_ep_h,
                               ucs_status_t status) { static_cast<Peer*>(lost)->Lose(status); },
                      .arg = &peer}};
  if (const ucs_status_t status = api_.ucp_ep_create(worker_, &params, &peer.endpoint);
      status != UCS_OK) {
    peer.endpoint = nullptr;
    peer.Lose(status);
  }
}

// A system call takes longer than a small message over RDMA, so it is made only now and then.
bool UcxTransport::ProgressBeside() {
  constexpr std::chrono::microseconds kTimeBetweenLooks(200);
  const Time now = Now();
  if (holding_back_.empty() && now < next_look_beside_ && !beside_->inbox().has_connections())
    return false;
  next_look_beside_ = now + kTimeBetweenLooks;
  bool worked = beside_->Progress();
  for (Peer* peer : std::exchange(holding_back_, {})) {
    if (!beside_->IsOpen(peer->rank) && !beside_->LostAt(peer->rank)) {
      holding_back_.push_back(peer);
      continue;
    }
    for (Transfer* transfer : std::exchange(peer->held_back, {})) Issue(*transfer);
    worked = true;
  }
  for (auto next = in_flight_.begin(); next != in_flight_.end() && is_flushing_; ++next) {
    Transfer& flush = *next;
    if (flush.purpose != Purpose::kFlush || flush.outstanding == nullptr ||
        !beside_->LostAt(flush.peer->rank))
      continue;
    std::exchange(flush.outstanding, nullptr)->NoteSuccess();  // UCX would never end it.
    worked = true;
  }
  return worked;
}

bool UcxTransport::Progress() {
  const bool worked = api_.ucp_worker_progress(worker_) != 0;
  // Only once, so that the failure can still be told to the peers.
  if (TakeLackOfMemory() && !is_flushing_ && !std::exchange(has_run_out_, true))
    throw std::bad_alloc();
  return ProgressBeside() || worked;
}

absl::StatusOr<Time> UcxTransport::PrepareToSleep(std::vector<pollfd>& descriptors) {
  constexpr std::chrono::microseconds kTimeBetweenPolls(50);
  FUSECOMM_ASSIGN_OR_RETURN(const Time until, beside_->PrepareToSleep(descriptors));
  if (context_->polls()) return std::min(until, Now() + kTimeBetweenPolls);
  descriptors.push_back({.fd = event_fd_, .events = POLLIN});
  const ucs_status_t status = api_.ucp_worker_arm(worker_);
  if (status == UCS_ERR_BUSY) return Time();
  FUSECOMM_RETURN_IF_ERROR(api_.Check("wait for events", status));
  return until;
}

void UcxTransport::NameRegistration(ucp_request_param_t& params, const void* data,
                                    size_t bytes) const {
  if (bytes <= kLongestCopiedBytes || !api_.takes_registrations) return;
  params.memh = context_->RegistrationOf(data, bytes);
  if (params.memh != nullptr) params.op_attr_mask |= UCP_OP_ATTR_FIELD_MEMH;
}

UcxTransport::Purpose UcxTransport::PurposeOf(Channel channel) {
  return CarriesCollectives(channel) ? Purpose::kCollective : Purpose::kMessage;
}

UcxTransport::Transfer& UcxTransport::Begin(int peer, Purpose purpose, Outstanding* outstanding) {
  if (spare_.empty()) spare_.emplace_back();
  in_flight_.splice(in_flight_.begin(), spare_, spare_.begin());
  Transfer& transfer = in_flight_.front();
  transfer = {in_flight_.begin(),      &peers_[peer], outstanding, purpose, nullptr,
              std::move(transfer.copy)};
  if (outstanding != nullptr) ++outstanding->count;
  if (purpose == Purpose::kCollective) ++transfer.peer->collective_transfers;
  return transfer;
}

void UcxTransport::Started(Transfer& transfer, ucs_status_ptr_t result) {
  if (!UCS_PTR_IS_PTR(result)) return End(transfer, UCS_PTR_STATUS(result));
  // Before 1.17, a recv may call back before it returns its request.
  if (transfer.ended) return api_.ucp_request_free(result);
  transfer.request = result;
}

void UcxTransport::End(Transfer& transfer, ucs_status_t status) {
  transfer.ended = true;
  if (transfer.request != nullptr) api_.ucp_request_free(transfer.request);
  if (status != UCS_OK) transfer.peer->Lose(status);
  if (status == UCS_OK || transfer.purpose == Purpose::kFlush) {
    if (transfer.outstanding != nullptr) transfer.outstanding->NoteSuccess();
    if (transfer.purpose == Purpose::kCollective) --transfer.peer->collective_transfers;
  }
  spare_.splice(spare_.begin(), in_flight_, transfer.position);
}

ucp_request_param_t UcxTransport::SendCallbackFor(Transfer& transfer) {
  return {.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA,
          .cb = {.send =
                     [](void*, ucs_status_t status, void* ended) {
                       auto& transfer = *static_cast<Transfer*>(ended);
                       transfer.peer->owner->End(transfer, status);
                     }},
          .user_data = &transfer};
}

ucp_request_param_t UcxTransport::RecvCallbackFor(Transfer& transfer) {
  return {.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA,
          .cb = {.recv =
                     [](void*, ucs_status_t status, const ucp_tag_recv_info_t*, void* ended) {
                       auto& transfer = *static_cast<Transfer*>(ended);
                       transfer.peer->owner->End(transfer, status);
                     }},
          .user_data = &transfer};
}

void UcxTransport::StartSend(Transfer& transfer, Channel channel, const void* data, size_t count,
                             ucp_datatype_t type) {
  transfer.send = {TagOf(channel, rank_), data, count, type};
  Issue(transfer);
}

void UcxTransport::Issue(Transfer& transfer) {
  Peer& peer = *transfer.peer;
  if (!peer.held_back.empty() || (!beside_->IsOpen(peer.rank) && !LostAt(peer.rank))) {
    if (peer.held_back.empty()) holding_back_.push_back(&peer);
    return peer.held_back.push_back(&transfer);
  }
  if (peer.endpoint == nullptr && !LostAt(peer.rank)) OpenEndpoint(peer);
  if (LostAt(peer.rank)) return End(transfer, UCS_ERR_CANCELED);
  ucp_request_param_t params = SendCallbackFor(transfer);
  if (transfer.purpose == Purpose::kFlush)
    return Started(transfer, api_.ucp_ep_flush_nbx(peer.endpoint, &params));
  const auto& [tag, data, count, type] = transfer.send;
  params.op_attr_mask |= UCP_OP_ATTR_FIELD_DATATYPE;
  params.datatype = type;
  NameRegistration(params, data, count);
  if (data == transfer.copy.data()) params.op_attr_mask |= UCP_OP_ATTR_FLAG_FAST_CMPL;
  Started(transfer, api_.ucp_tag_send_nbx(peer.endpoint, data, count, tag, &params));
}

void UcxTransport::Send(int peer, Channel channel, const std::byte* data, size_t bytes,
                        Outstanding& outstanding) {
  if (bytes == 0) return;
  Connect(peer);
  sent_bytes_ += bytes;
  StartSend(Begin(peer, PurposeOf(channel), &outstanding), channel, data, bytes);
}

void UcxTransport::Recv(int peer, Channel channel, std::byte* data, size_t bytes,
                        Outstanding& outstanding) {
  if (bytes == 0) return;
  Connect(peer);  // Only a connection can tell us of the sender's death.
  Transfer& transfer = Begin(peer, PurposeOf(channel), &outstanding);
  ucp_request_param_t params = RecvCallbackFor(transfer);
  NameRegistration(params, data, bytes);
  Started(transfer,
          api_.ucp_tag_recv_nbx(worker_, data, bytes, TagOf(channel, peer), kWholeTag, &params));
}

void UcxTransport::Flush(int peer, Outstanding& outstanding) {
  is_flushing_ = true;
  if (IsUsed(peer)) Issue(Begin(peer, Purpose::kFlush, &outstanding));
}

void UcxTransport::SendJoined(int peer, Channel channel, std::span<const std::byte> head,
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

std::optional<UcxTransport::ControlMessage> UcxTransport::NextControlMessage() {
  ucp_tag_recv_info_t info;
  while (ucp_tag_message_h probed =
             api_.ucp_tag_probe_nb(worker_, TagOf(kControlChannel, 0), ~kSenderMask, 1, &info)) {
    if ((info.sender_tag & kSenderMask) >= peers_.size()) continue;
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
  return beside_->NextControlMessage();
}

void UcxTransport::DestroyWorker() {
  if (worker_ == nullptr) return;
  const ucp_request_param_t force{.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
                                  .flags = UCP_EP_CLOSE_FLAG_FORCE};
  for (Peer& peer : peers_) {
    if (peer.endpoint == nullptr) continue;
    // UCX keeps a request that is freed early until it is done with it.
    void* const request = api_.ucp_ep_close_nbx(std::exchange(peer.endpoint, nullptr), &force);
    if (UCS_PTR_IS_PTR(request)) api_.ucp_request_free(request);
  }
  for (auto next = in_flight_.begin(); next != in_flight_.end();) {
    if (void* const request = (next++)->request)
      api_.ucp_request_cancel(worker_, request);  // May end it, and unlink it.
  }
  // Forced closes leave callbacks that destroying would trip over.
  for (const Time until = Now() + std::chrono::milliseconds(200);
       api_.ucp_worker_progress(worker_) != 0 && Now() < until;) {
  }
  for (Transfer& transfer : in_flight_) {
    if (transfer.request != nullptr)
      api_.ucp_request_free(std::exchange(transfer.request, nullptr));
  }
  api_.ucp_worker_destroy(std::exchange(worker_, nullptr));
}

}  // namespace fusecomm::ucx
