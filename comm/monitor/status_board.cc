#include "comm/monitor/status_board.h"

#include "comm/core/wire.h"
#include "comm/monitor/board_reader.h"

namespace fusecomm {

StatusBoard::StatusBoard(const shm::SharedFile& file, Topology topology, int rank)
    : file_(file),
      topology_(std::move(topology)),
      rank_(rank),
      layout_{static_cast<size_t>(topology_.size()),
              topology_.RanksOn(topology_.HostOf(rank)).size()} {}

absl::StatusOr<std::unique_ptr<StatusBoard>> StatusBoard::Open(const shm::SharedFile& file,
                                                               const Topology& topology, int rank) {
  std::unique_ptr<StatusBoard> board(new StatusBoard(file, topology, rank));
  const size_t bytes = board->layout_.answers();
  FUSECOMM_ASSIGN_OR_RETURN(board->mapping_, file.Map(0, bytes));
  if (topology.LocalRankOf(rank) == 0)
    FUSECOMM_RETURN_IF_ERROR(file.Reserve(0, bytes, board->mapping_.data()));
  return board;
}

void StatusBoard::Publish(uint64_t id, bool is_group,
                          std::span<const BoardLayout::Member> members) {
  if (topology_.LocalRankOf(rank_) != 0) return;
  std::ranges::copy(members, this->members().begin());
  header().id = id;
  header().created = Now();
  header().size = topology_.size();
  header().local_size = static_cast<int32_t>(layout_.local_size);
  header().host = topology_.HostOf(rank_);
  header().is_group = is_group ? 1 : 0;
  std::atomic_ref(header().magic) = BoardLayout::kMagic;
}

void StatusBoard::NoteLeft(const absl::Status& reason) {
  reason.message().copy(own().failure.data(), own().failure.size() - 1);
  own().has_left = true;
}

void StatusBoard::Serve(Time now, OtherHosts& hosts, const FailureDetector& detector) {
  // A host's first rank may be the one that hangs.
  constexpr std::chrono::milliseconds kTimeForFirstRanks(500);
  const std::atomic_ref taken(header().taken);
  const uint64_t asked = std::atomic_ref(header().asked);
  if (uint64_t last = taken; last != asked && taken.compare_exchange_strong(last, asked)) {
    question_ = asked;
    std::atomic_ref(header().answer_bytes) = 0;
    has_answered_.assign(topology_.host_count(), false);
    has_answered_[topology_.HostOf(rank_)] = true;
    ask_again_at_ = now + kTimeForFirstRanks;
    Ask(hosts, detector, /*every_rank=*/false);
  } else if (now >= ask_again_at_) {
    ask_again_at_ = Time::max();
    Ask(hosts, detector, /*every_rank=*/true);
  }
  for (const StatusMessage& message : hosts.TakeStatusMessages()) {
    if (message.answer.empty()) {
      hosts.SendStatusMessage({message.peer, DescribeHost()});
    } else if (!has_answered_[topology_.HostOf(message.peer)]) {
      has_answered_[topology_.HostOf(message.peer)] = true;
      PostAnswer(message.answer);
    }
  }
}

void StatusBoard::Ask(OtherHosts& hosts, const FailureDetector& detector, bool every_rank) {
  CommView departed{.id = header().id};
  for (int peer = 0; peer < topology_.size(); ++peer) {
    if (has_answered_[topology_.HostOf(peer)]) continue;
    const Departure departure = detector.DepartureOf(peer);
    if (departure == Departure::kNone) {
      if (every_rank == (topology_.LocalRankOf(peer) > 0)) hosts.SendStatusMessage({peer});
    } else if (every_rank && detector.ConnectionFaultOf(peer).empty()) {
      departed.ranks.push_back({.rank = peer,
                                .pid = members()[peer].process.pid,
                                .process = ProcessState::kGone,
                                .has_left = departure == Departure::kClosed});
    }
  }
  if (!departed.ranks.empty()) PostAnswer(Encode({departed}));
}

std::string StatusBoard::DescribeHost() const {
  std::vector<ProcessId> processes;
  for (const int rank : topology_.RanksOn(topology_.HostOf(rank_)))
    processes.push_back(members()[rank].process);
  std::vector<CommView> comms;
  for (const BoardReader& board : BoardReader::FindAll(processes)) comms.push_back(board.Read());
  return Encode(comms);
}

// One that does not fit, or for which there is no memory, leaves its host unknown.
void StatusBoard::PostAnswer(std::string_view answer) {
  const std::string bytes = WireWriter().Text(answer).bytes();
  const size_t at = layout_.answers() + std::atomic_ref(header().answer_bytes);
  if (std::atomic_ref(header().taken) == question_ && at + bytes.size() <= layout_.end() &&
      pwrite(file_.fd(), bytes.data(), bytes.size(), static_cast<off_t>(at)) == std::ssize(bytes))
    std::atomic_ref(header().answer_bytes) += bytes.size();
}

}  // namespace fusecomm
