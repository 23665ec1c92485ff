#include "comm/monitor/blame.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "comm/core/text.h"

namespace fusecomm {
namespace {

// Any peer might yet send, so the recv is lost only if one has died or all have left.
absl::Status BlameAnySource(const Message& recv, int rank, int size, FailureDetector& detector) {
  int closed = 0;
  for (int peer = 0; peer < size; ++peer) {
    if (peer == rank) continue;
    detector.Watch(peer);
    const Departure departure = detector.DepartureOf(peer);
    if (departure == Departure::kClosed) ++closed;
    if (departure == Departure::kVanished || closed == size - 1) {
      return PeerLost(Describe(recv), ": ", ExplainDeparture(peer, detector));
    }
  }
  return absl::OkStatus();
}

// "rank 1 has ..." or "rank 1 and rank 2 have ...".
void AddClaim(std::vector<std::string>& claims, const std::vector<int>& ranks,
              std::string_view what) {
  if (ranks.empty()) return;
  claims.push_back(absl::StrCat(NameRanks(ranks), ranks.size() == 1 ? " has " : " have ", what));
}

}  // namespace

std::string ExplainDeparture(int peer, const FailureDetector& detector) {
  const Departure departure = detector.DepartureOf(peer);
  const std::string fault =
      departure == Departure::kVanished ? detector.ConnectionFaultOf(peer) : "";
  return fault.empty() ? DescribeDeparture(peer, departure)
                       : absl::StrCat("rank ", peer, " ", fault);
}

absl::Status BlameDeparted(const Operation& batch, int rank, int size, FailureDetector& detector) {
  for (const Operation::Transfer& transfer : batch.transfers) {
    const Message& message = transfer.message;
    if (transfer.done) continue;
    if (message.peer == kAnySource) {
      FUSECOMM_RETURN_IF_ERROR(BlameAnySource(message, rank, size, detector));
      continue;
    }
    detector.Watch(message.peer);
    if (detector.DepartureOf(message.peer) != Departure::kNone)
      return PeerLost(Describe(batch.Shown(transfer)), ": ",
                      ExplainDeparture(message.peer, detector));
  }
  return absl::OkStatus();
}

absl::Status BlameLate(const Operation& operation, Duration timeout, int rank, int size,
                       const FailureDetector& detector) {
  std::vector<int> busy;
  std::vector<int> absent;
  std::vector<int> silent;
  std::vector<int> held_up;
  std::vector<int> lost;
  std::vector<int> left;
  for (int peer = 0; peer < size; ++peer) {
    if (peer == rank) continue;
    if (const Departure departure = detector.DepartureOf(peer); departure != Departure::kNone) {
      if (!operation.Involves(peer)) continue;
      if (departure == Departure::kVanished) lost.push_back(peer);
      // Elsewhere the back end knows whether that rank had done its part.
      if (departure == Departure::kClosed && operation.on_stream) left.push_back(peer);
      continue;
    }
    const PeerStatus status = detector.StatusOf(peer);
    if (operation.call != nullptr && status.started < operation.sequence) {
      if (!status.responsive) {
        absent.push_back(peer);
      } else if (status.finished < status.started) {
        held_up.push_back(peer);
      } else {
        busy.push_back(peer);
      }
    } else if (!status.responsive) {
      silent.push_back(peer);
    }
  }

  std::vector<std::string> claims;
  AddClaim(claims, absent, "not arrived and not answered (stopped, busy or cut off)");
  AddClaim(claims, busy, "not arrived");
  if (claims.empty()) AddClaim(claims, silent, "not answered (stopped, busy or cut off)");
  if (claims.empty()) AddClaim(claims, lost, "died or been cut off");
  if (claims.empty()) AddClaim(claims, left, "destroyed the communicator");
  // Ranks that wait in an earlier call are most likely victims too.
  if (claims.empty()) AddClaim(claims, held_up, "not finished an earlier call");
  if (claims.empty()) {
    claims.emplace_back(operation.call != nullptr ? "all ranks have arrived, but it takes longer"
                                                  : "its other half has not been posted");
  }
  if (operation.enqueueing && operation.call == nullptr)
    claims.emplace_back(
        "on a GPU, the first send to a rank holds the host until that posts its recv");
  for (const std::vector<int>* ranks : {&absent, &silent, &lost}) {
    const std::string fault = ranks->empty() ? "" : detector.ConnectionFaultOf(ranks->front());
    if (fault.empty()) continue;
    claims.push_back(absl::StrCat("rank ", ranks->front(), " ", fault));
    break;
  }
  return TimedOut(Describe(operation), " timed out after ", ToSeconds(timeout),
                  " s: ", absl::StrJoin(claims, "; "));
}

}  // namespace fusecomm
