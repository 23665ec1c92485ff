// Reads the status boards of this user's processes, through /proc and without their help.
#pragma once

#include <map>
#include <span>
#include <vector>

#include "comm/monitor/comm_view.h"
#include "comm/monitor/status_board.h"
#include "comm/os/processes.h"

namespace fusecomm {

class BoardReader {
 public:
  // Those of `processes`, or of all if there are none.
  static std::vector<BoardReader> FindAll(std::span<const ProcessId> processes = {});

  uint64_t id() const { return header_.id; }
  CommView Read() const;

  void AskOtherHosts();
  // Whether a rank has taken that up.
  bool IsBeingAnswered() const;
  std::vector<CommView> Answers() const;

 private:
  BoardLayout layout() const {
    return {static_cast<size_t>(header_.size), static_cast<size_t>(header_.local_size)};
  }

  Descriptor file_;
  BoardLayout::Header header_{};
  std::map<ProcessId, ProcessInfo> holders_;
};

}  // namespace fusecomm
