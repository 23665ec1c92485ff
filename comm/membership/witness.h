// The launcher's side of a WitnessLink: it vouches for the end of its host's ranks.
#pragma once

#include <list>
#include <map>
#include <string>
#include <vector>

#include "comm/membership/witness_link.h"
#include "comm/transport/tcp/dialer.h"

namespace fusecomm {

// Nothing here waits.
class Witness {
 public:
  static absl::StatusOr<Witness> Open();

  // The value of kWitnessVariable for its ranks.
  const std::string& address() const { return address_; }

  void Advance();
  // Adds the descriptors that signal news, and returns when to advance at the latest.
  Time AddAwaited(std::vector<pollfd>& descriptors) const;
  // Whether some rank has yet to be told of an end.
  bool is_reporting() const { return !reports_.empty(); }

  bool has_job_given_up() const { return has_job_given_up_; }

  // Of the other hosts that its ranks have worked with, the latest first.
  const std::vector<std::string>& other_hosts() const { return other_hosts_; }

 private:
  struct Member {
    Enlistment enlistment;
    Vote last_vote = kNoVote;
  };
  struct Process {
    PrivateSocket socket;
    std::string buffer;
    std::map<std::string, Member> members;
  };
  struct Report {
    tcp::Dialer dialer;
    Time give_up_at;
  };

  // Whether it is still there.
  bool Read(Process& process);
  void Handle(Process& process, std::string_view frame);
  void NoteHosts(const Enlistment& enlistment);
  void ReportEnd(const Member& member);

  std::string address_;
  PrivateSocket listener_;
  bool can_accept_ = true;
  bool has_job_given_up_ = false;
  std::list<Process> processes_;
  std::list<Report> reports_;
  std::vector<std::string> other_hosts_;
};

}  // namespace fusecomm
