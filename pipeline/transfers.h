// The outputs of one run's steps, from their producers to their consumers.
//
// With dynamic sizes, a header goes ahead of each: its size, and the caller's description. On the
// host a recv gets its memory when the message comes, so it is posted as early as any other. On a
// GPU it is posted once the header is there. Neither takes a round trip.
#pragma once

#include <map>
#include <string>
#include <string_view>

#include "pipeline/buffer_pool.h"
#include "pipeline/exchange.h"

namespace fusecomm::pipeline {

class Transfers {
 public:
  struct Arrival {
    std::span<const std::byte> data;
    std::string_view description;
  };

  Transfers(const Program& program, Exchange& exchange, BufferPool& pool)
      : program_(program), exchange_(exchange), pool_(pool) {}

  // For a step of this rank, and without dynamic sizes before the recv of another's too.
  absl::StatusOr<std::span<std::byte>> Allocate(const Step& producer, size_t bytes);
  void Describe(const Step& producer, std::string_view description);

  absl::Status Post(const std::vector<P2pOp>& ops);
  // It stays until Release().
  absl::StatusOr<Arrival> Await(const Step& producer);
  std::span<const std::byte> DataOf(const Step& awaited) {
    return OutputOf(awaited).buffer.bytes();
  }
  void Release(const Step& producer) { outputs_.erase(program_.schedule.IndexOf(producer)); }

  // No buffer may go before its transfer has let go of it.
  absl::Status Drain();

 private:
  struct Header final : RecvAllocator {
    absl::StatusOr<std::byte*> Allocate(size_t size) override;
    uint64_t data_bytes() const;

    std::string bytes;
    RequestPtr request;
  };
  struct Output final : RecvAllocator {
    explicit Output(BufferPool& its_pool) : pool(its_pool) {}
    absl::StatusOr<std::byte*> Allocate(size_t size) override;

    BufferPool& pool;
    BufferPool::Buffer buffer;
    Header header;
    RequestPtr request;
    Receipt receipt{};
  };
  using Outputs = std::map<size_t, Output>;  // By the index of the producer.

  Output& OutputOf(const Step& producer);
  Direction DirectionOf(const P2pOp& op) const;
  absl::Status PostHeaders(const std::vector<P2pOp>& ops);

  const Program& program_;
  Exchange& exchange_;
  BufferPool& pool_;
  Outputs outputs_;
  Outputs sending_;
};

}  // namespace fusecomm::pipeline
