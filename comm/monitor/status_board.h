// What a communicator's ranks on one host show to `fusecomm status`. It lies at the start of their
// shared memory, so it can be read even for a rank that is stopped or dead. Other hosts' boards
// are fetched by whichever local rank first sees that they are wanted.
#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "comm/backend/backend.h"
#include "comm/backend/failure_detector.h"
#include "comm/backend/shm/shared_file.h"
#include "comm/core/topology.h"
#include "comm/monitor/flight_recorder.h"
#include "comm/os/processes.h"

namespace fusecomm {

// In this order: the header, a Member for each rank, a Record for each local one, and the answers.
struct BoardLayout {
  struct Member {
    uint64_t runtime_id;  // The same in all of a process's communicators.
    ProcessId process;
    int32_t host;
  };
  struct Record {
    bool has_left;
    std::array<char, 503> failure;
    CallLog calls;
  };
  static constexpr uint64_t kMagic = 0xf05e'c033'0002'0000 + sizeof(Record);
  struct Header {
    uint64_t magic;
    uint64_t id;
    Time created;
    int32_t size;
    int32_t local_size;
    int32_t host;
    int32_t is_group;
    // These are shared with readers. One who wants the answers sets `asked` to the time.
    uint64_t asked;
    uint64_t taken;         // The last of those that a rank has taken up.
    uint64_t answer_bytes;  // So far, as a WireWriter's texts.
  };

  size_t records() const { return sizeof(Header) + size * sizeof(Member); }
  size_t answers() const {
    return RoundUp(records() + local_size * sizeof(Record), shm::kPageBytes);
  }
  // Only what is written there takes memory.
  size_t end() const {
    return RoundUp(answers() + (size == local_size ? 0 : size * 64 * kKiB), shm::kHugePageBytes);
  }

  size_t size;
  size_t local_size;
};

class StatusBoard {
 public:
  // `file` must last as long as Serve() is called.
  static absl::StatusOr<std::unique_ptr<StatusBoard>> Open(const shm::SharedFile& file,
                                                           const Topology& topology, int rank);
  // Once all local ranks have opened it.
  void Publish(uint64_t id, bool is_group, std::span<const BoardLayout::Member> members);
  // Another communicator has taken this one's place.
  void Withdraw() { std::atomic_ref(header().magic) = 0; }

  CallLog& calls() const { return own().calls; }
  void NoteLeft(const absl::Status& reason);
  // At every health check. Asks other hosts if that is wanted, and answers them.
  void Serve(Time now, OtherHosts& hosts, const FailureDetector& detector);

 private:
  StatusBoard(const shm::SharedFile& file, Topology topology, int rank);

  BoardLayout::Header& header() const {
    return *reinterpret_cast<BoardLayout::Header*>(mapping_.data());
  }
  std::span<BoardLayout::Member> members() const {
    return {reinterpret_cast<BoardLayout::Member*>(&header() + 1), layout_.size};
  }
  BoardLayout::Record& own() const {
    return reinterpret_cast<BoardLayout::Record*>(mapping_.data() +
                                                  layout_.records())[topology_.LocalRankOf(rank_)];
  }
  void Ask(OtherHosts& hosts, const FailureDetector& detector, bool every_rank);
  std::string DescribeHost() const;
  void PostAnswer(std::string_view answer);

  const shm::SharedFile& file_;
  const Topology topology_;
  const int rank_;
  const BoardLayout layout_;
  shm::Mapping mapping_;

  uint64_t question_ = 0;           // That this rank has taken up.
  std::vector<bool> has_answered_;  // By host.
  Time ask_again_at_ = Time::max();
};

}  // namespace fusecomm
