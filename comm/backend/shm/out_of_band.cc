#include "comm/backend/shm/out_of_band.h"

#include "comm/core/wire.h"

namespace fusecomm::shm {
namespace {

class SharedMemoryChannel final : public OutOfBandChannel {
 public:
  SharedMemoryChannel(Host& host, Mapping buffers)
      : host_(host), segment_(host.segment), buffers_(std::move(buffers)), read_(segment_.size()) {}

  absl::Status Broadcast(std::string_view text) override {
    Flag& length = segment_.StateOf(segment_.rank()).out_of_band_bytes;
    const std::string message = WireWriter().Text(text).bytes();
    if (length.Read() + message.size() > kOutOfBandBytes)
      return Exhausted("the survivors have too much to tell each other");
    message.copy(BufferOf(segment_.rank()) + length.Read(), message.size());
    length.Raise(length.Read() + message.size());
    return absl::OkStatus();
  }

  std::vector<std::string> Collect() override {
    std::vector<std::string> messages;
    for (int rank = 0; rank < segment_.size(); ++rank) {
      const size_t length = segment_.StateOf(rank).out_of_band_bytes.Read();
      for (WireReader reader({BufferOf(rank) + read_[rank], length - read_[rank]}); !reader.done();)
        messages.emplace_back(reader.Text());
      read_[rank] = length;
    }
    return messages;
  }

  void Deliver(const std::vector<int>& /*ranks*/) override {}

  Reach ReachOf(int /*rank*/) const override { return Reach::kReached; }
  Deaths KnownDeaths() const override { return host_.local_peers.Ended(); }
  absl::Status RecordVote(Vote vote) override {
    host_.local_peers.RecordVote(vote);
    return absl::OkStatus();
  }

 private:
  char* BufferOf(int rank) const {
    return reinterpret_cast<char*>(buffers_.data()) + rank * kOutOfBandBytes;
  }

  Host& host_;
  const Segment& segment_;
  Mapping buffers_;
  std::vector<size_t> read_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<OutOfBandChannel>> MakeOutOfBandChannel(Host& host) {
  const Segment& segment = host.segment;
  const size_t own = segment.rank() * kOutOfBandBytes;
  FUSECOMM_ASSIGN_OR_RETURN(Mapping buffers, segment.file().Map(segment.OutOfBandOffset(),
                                                                segment.size() * kOutOfBandBytes));
  FUSECOMM_RETURN_IF_ERROR(segment.file().Reserve(segment.OutOfBandOffset() + own, kOutOfBandBytes,
                                                  buffers.data() + own));
  return std::make_unique<SharedMemoryChannel>(host, std::move(buffers));
}

}  // namespace fusecomm::shm
