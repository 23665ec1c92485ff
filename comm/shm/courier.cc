#include "comm/shm/courier.h"

#include "comm/core/wire.h"

namespace fusecomm::shm {
namespace {

class NoticeBoards final : public Courier {
 public:
  NoticeBoards(const Host& host, Mapping boards)
      : host_(host), segment_(host.segment), boards_(std::move(boards)), read_(segment_.size()) {}

  absl::Status Broadcast(std::string_view text) override {
    Flag& length = segment_.StateOf(segment_.rank()).notice_bytes;
    const std::string notice = WireWriter().Text(text).bytes();
    if (length.Read() + notice.size() > kNoticeBoardBytes)
      return Exhausted("the survivors have too much to tell each other");
    notice.copy(BoardOf(segment_.rank()) + length.Read(), notice.size());
    length.Raise(length.Read() + notice.size());
    return absl::OkStatus();
  }

  std::vector<std::string> Collect() override {
    std::vector<std::string> notices;
    for (int rank = 0; rank < segment_.size(); ++rank) {
      const size_t length = segment_.StateOf(rank).notice_bytes.Read();
      for (WireReader reader({BoardOf(rank) + read_[rank], length - read_[rank]}); !reader.done();)
        notices.emplace_back(reader.Text());
      read_[rank] = length;
    }
    return notices;
  }

  bool IsGone(int rank) const override { return host_.neighbours.HasEnded(rank); }
  void Deliver(const std::vector<int>& /*ranks*/) override {}

 private:
  char* BoardOf(int rank) const {
    return reinterpret_cast<char*>(boards_.data()) + rank * kNoticeBoardBytes;
  }

  const Host& host_;
  const Segment& segment_;
  Mapping boards_;
  std::vector<size_t> read_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Courier>> MakeCourier(const Host& host) {
  const Segment& segment = host.segment;
  const size_t own = segment.rank() * kNoticeBoardBytes;
  FUSECOMM_ASSIGN_OR_RETURN(Mapping boards, segment.file().Map(segment.NoticeBoardsOffset(),
                                                               segment.size() * kNoticeBoardBytes));
  FUSECOMM_RETURN_IF_ERROR(segment.file().Reserve(segment.NoticeBoardsOffset() + own,
                                                  kNoticeBoardBytes, boards.data() + own));
  return std::make_unique<NoticeBoards>(host, std::move(boards));
}

}  // namespace fusecomm::shm
