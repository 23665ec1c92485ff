#include "pipeline/transfers.h"

#include <cstring>

namespace fusecomm::pipeline {

absl::StatusOr<std::byte*> Transfers::Header::Allocate(size_t size) {
  bytes.resize(size);
  return reinterpret_cast<std::byte*>(bytes.data());
}

uint64_t Transfers::Header::data_bytes() const {
  uint64_t size = 0;
  std::memcpy(&size, bytes.data(), sizeof(size));
  return size;
}

absl::StatusOr<std::byte*> Transfers::Output::Allocate(size_t size) {
  FUSECOMM_ASSIGN_OR_RETURN(buffer, pool.Take(size));
  receipt.bytes = size;
  return buffer.bytes().data();
}

Transfers::Output& Transfers::OutputOf(const Step& producer) {
  return outputs_.try_emplace(program_.schedule.IndexOf(producer), pool_).first->second;
}

absl::StatusOr<std::span<std::byte>> Transfers::Allocate(const Step& producer, size_t bytes) {
  const auto is_done = [](const RequestPtr& request) {
    return request == nullptr || (request->finished() && request->status().ok());
  };
  std::erase_if(sending_, [&](const Outputs::value_type& sent) {
    return is_done(sent.second.request) && is_done(sent.second.header.request);
  });
  FUSECOMM_ASSIGN_OR_RETURN(std::byte* const data, OutputOf(producer).Allocate(bytes));
  return std::span(data, bytes);
}

void Transfers::Describe(const Step& producer, std::string_view description) {
  Output& output = OutputOf(producer);
  const uint64_t size = output.buffer.bytes().size();
  output.header.bytes.assign(reinterpret_cast<const char*>(&size), sizeof(size))
      .append(description);
}

Direction Transfers::DirectionOf(const P2pOp& op) const {
  return static_cast<Direction>((program_.schedule.SendsToNext(op.producer) ? 0 : 2) +
                                (op.is_send ? 0 : 1));
}

// All are posted before any is awaited.
absl::Status Transfers::PostHeaders(const std::vector<P2pOp>& ops) {
  for (const P2pOp& op : ops) {
    Header& header = OutputOf(op.producer).header;
    FUSECOMM_ASSIGN_OR_RETURN(
        header.request,
        exchange_.PostHeader({DirectionOf(op), header.bytes.data(), header.bytes.size(), nullptr,
                              op.is_send ? nullptr : &header}));
  }
  for (const P2pOp& op : ops) {
    if (op.is_send || exchange_.has_tags()) continue;
    const Header& header = OutputOf(op.producer).header;
    FUSECOMM_RETURN_IF_ERROR(header.request->Wait());
    FUSECOMM_RETURN_IF_ERROR(Allocate(op.producer, header.data_bytes()).status());
  }
  return absl::OkStatus();
}

absl::Status Transfers::Post(const std::vector<P2pOp>& ops) {
  const bool dynamic = program_.mode.dynamic_sizes;
  if (dynamic) FUSECOMM_RETURN_IF_ERROR(PostHeaders(ops));
  std::vector<Transfer> transfers;
  for (const P2pOp& op : ops) {
    Output& output = OutputOf(op.producer);
    const std::span<std::byte> bytes = output.buffer.bytes();
    transfers.push_back({DirectionOf(op), bytes.data(), bytes.size(),
                         op.is_send ? nullptr : &output.receipt,
                         dynamic && !op.is_send && exchange_.has_tags() ? &output : nullptr});
  }
  std::vector<RequestPtr> requests(ops.size());
  const absl::Status status = exchange_.Post(transfers, requests);
  for (size_t i = 0; i < ops.size(); ++i) {
    OutputOf(ops[i].producer).request = requests[i];
    if (ops[i].is_send)
      sending_.insert(outputs_.extract(program_.schedule.IndexOf(ops[i].producer)));
  }
  return status;
}

absl::StatusOr<Transfers::Arrival> Transfers::Await(const Step& producer) {
  Output& output = OutputOf(producer);
  FUSECOMM_RETURN_IF_ERROR(WaitAll({&output.header.request, 1}));
  if (output.request != nullptr)
    FUSECOMM_RETURN_IF_ERROR(output.request->Await(exchange_.location().stream));
  const std::span<std::byte> data = output.buffer.bytes();
  if (output.receipt.bytes != data.size()) {
    return Mismatch("ranks disagree on the size of micro-batch ", producer.micro_batch, ": rank ",
                    program_.schedule.RankOf(producer), " has ", output.receipt.bytes,
                    " bytes; rank ", exchange_.comm().rank(), " has ", data.size());
  }
  const std::string_view header = output.header.bytes;
  return Arrival{data, header.substr(std::min(header.size(), sizeof(uint64_t)))};
}

absl::Status Transfers::Drain() {
  absl::Status status;
  for (const Outputs* outputs : {&outputs_, &sending_}) {
    for (const auto& [index, output] : *outputs)
      status.Update(WaitAll(std::array{output.header.request, output.request}));
  }
  return status;
}

}  // namespace fusecomm::pipeline
