#include "comm/monitor/board_reader.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>

#include "comm/core/wire.h"

namespace fusecomm {
namespace {

// Zeros where the file ends early.
template <typename T>
std::vector<T> ReadArray(const Descriptor& file, size_t offset, size_t count) {
  std::vector<T> values(count);
  std::ignore = pread(file.get(), values.data(), count * sizeof(T), static_cast<off_t>(offset));
  return values;
}

BoardLayout::Header HeaderOf(const Descriptor& file) {
  return ReadArray<BoardLayout::Header>(file, 0, 1)[0];
}

CallView ViewOf(const CallLog::Entry& entry, double seconds) {
  const bool is_message = entry.sequence == 0 && entry.messages > 0;
  return {.text = entry.Describe() + (entry.outcome == CallLog::Outcome::kFailed ? ": failed" : ""),
          .order = entry.order,
          .is_pending = entry.outcome == CallLog::Outcome::kPending,
          .seconds = seconds,
          .sequence = entry.sequence,
          .peer = is_message ? entry.message.peer : -1};
}

std::vector<CallView> CallsIn(CallLog log) {
  constexpr size_t kMostPending = 8;
  constexpr size_t kMostEnded = 3;
  std::ranges::sort(log.ring, {}, &CallLog::Entry::serial);
  std::vector<CallView> calls;
  for (const auto& [call, since] : log.stalls) {
    if (call.serial != 0) calls.push_back(ViewOf(call, ToSeconds(Now() - since)));
  }
  std::vector<const CallLog::Entry*> ended;
  for (const CallLog::Entry& entry : log.ring) {
    const auto is_same = [&](const CallLog::Stall& stall) {
      return stall.call.serial == entry.serial;
    };
    if (entry.serial == 0 || std::ranges::any_of(log.stalls, is_same)) continue;
    if (entry.outcome != CallLog::Outcome::kPending) {
      ended.push_back(&entry);
    } else if (calls.size() < kMostPending) {
      calls.push_back(ViewOf(entry, 0));
    }
  }
  for (const CallLog::Entry* entry : std::span(ended).last(std::min(ended.size(), kMostEnded)))
    calls.push_back(ViewOf(*entry, 0));
  return calls;
}

}  // namespace

std::vector<BoardReader> BoardReader::FindAll(std::span<const ProcessId> processes) {
  std::map<ino_t, BoardReader> found;
  for (const ProcessInfo& process : ProcessesOfThisUser()) {
    if (!processes.empty() && std::ranges::count(processes, process.own_id) == 0) continue;
    for (const std::string& path : OpenFilesNamed(process.pid, "/memfd:fusecomm (deleted)")) {
      struct stat file{};
      if (stat(path.c_str(), &file) != 0) continue;
      BoardReader& board = found[file.st_ino];
      if (!board.file_.valid()) board.file_ = Descriptor(open(path.c_str(), O_RDWR | O_CLOEXEC));
      board.holders_[process.own_id] = process;
    }
  }
  std::vector<BoardReader> boards;
  for (auto& [inode, board] : found) {
    board.header_ = HeaderOf(board.file_);
    if (board.header_.magic == BoardLayout::kMagic) boards.push_back(std::move(board));
  }
  return boards;
}

CommView BoardReader::Read() const {
  const auto records =
      ReadArray<BoardLayout::Record>(file_, layout().records(), header_.local_size);
  CommView comm{.id = header_.id,
                .is_group = header_.is_group != 0,
                .age_seconds = ToSeconds(Now() - header_.created)};
  for (const auto& member : ReadArray<BoardLayout::Member>(file_, sizeof(header_), header_.size)) {
    const auto rank = static_cast<int>(comm.pids.size());
    comm.runtime_ids.push_back(member.runtime_id);
    comm.pids.push_back(member.process.pid);
    comm.hosts.push_back(member.host);
    if (member.host != header_.host) continue;
    const BoardLayout::Record& record = records.at(comm.ranks.size());
    RankView& view = comm.ranks.emplace_back(RankView{.rank = rank,
                                                      .pid = member.process.pid,
                                                      .process = ProcessState::kGone,
                                                      .has_left = record.has_left,
                                                      .failure = record.failure.data(),
                                                      .collectives = record.calls.collectives,
                                                      .calls = CallsIn(record.calls)});
    if (const auto holder = holders_.find(member.process); holder != holders_.end()) {
      view.pid = holder->second.pid;
      view.process = holder->second.is_stopped ? ProcessState::kStopped : ProcessState::kRunning;
    }
  }
  return comm;
}

void BoardReader::AskOtherHosts() {
  header_.asked = Now().time_since_epoch().count();
  std::ignore = pwrite(file_.get(), &header_.asked, sizeof(header_.asked),
                       offsetof(BoardLayout::Header, asked));
}

bool BoardReader::IsBeingAnswered() const { return HeaderOf(file_).taken >= header_.asked; }

std::vector<CommView> BoardReader::Answers() const {
  std::vector<CommView> comms;
  if (!IsBeingAnswered()) return comms;
  const auto bytes = ReadArray<char>(file_, layout().answers(), HeaderOf(file_).answer_bytes);
  for (WireReader reader({bytes.data(), bytes.size()}); !reader.done();)
    std::ranges::move(DecodeViews(reader.Text()), std::back_inserter(comms));
  return comms;
}

}  // namespace fusecomm
