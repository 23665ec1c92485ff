#include "integrations/jax/job.h"

#include <algorithm>
#include <bit>
#include <charconv>
#include <cstring>
#include <utility>

namespace fusecomm::jax {
namespace {

// In the reason of an abort, what follows this is the job's first failure.
constexpr const char* kCause = "the JAX job has failed: ";
constexpr const char* kOnlySome = "only some processes have reached the first collective of ";

std::string Listed(std::span<const int> ranks) {
  constexpr size_t kMostListed = 16;
  std::string text;
  for (const int rank : ranks.first(std::min(ranks.size(), kMostListed)))
    text += (text.empty() ? "" : ", ") + std::to_string(rank);
  return "[" + text + (ranks.size() > kMostListed ? ", ...]" : "]");
}

// The library's messages count ranks within the group, which JAX's users never see.
std::string WithWorldRanks(std::string text, std::span<const int> members) {
  constexpr std::string_view kWord = "rank ";
  for (size_t at = 0; (at = text.find(kWord, at)) != std::string::npos;) {
    at += kWord.size();
    size_t rank = 0;
    const auto [end, error] = std::from_chars(&text[at], text.data() + text.size(), rank);
    if (error == std::errc() && rank < members.size())
      text.replace(at, end - &text[at], std::to_string(members[rank]));
  }
  return text;
}

}  // namespace

void Job::Start(fusecomm_comm* all, std::span<const int64_t> devices, int log) {
  const std::lock_guard alive(lifetime_);
  devices_.assign(devices.begin(), devices.end());
  log_ = log;
  exit_ = all;
  const fusecomm_comm_options options{.struct_size = sizeof(options), .log = Log};
  if (fusecomm_comm_split(all, 0, 0, &options, &world_) != FUSECOMM_OK) Fail(fusecomm_last_error());
}

void Job::Abort(const std::string& reason) {
  const std::shared_lock alive(lifetime_);
  Fail("rank " + std::to_string(fusecomm_comm_rank(world_)) + " " + reason);
}

bool Job::Stop(double seconds) {
  bool has_failed = false;
  {
    const std::scoped_lock lock(lifetime_, mutex_);
    has_failed = !failure_.empty();
    if (!has_failed) failure_ = "this process has left the job";
    for (Group& group : groups_) fusecomm_comm_destroy(std::exchange(group.comm, nullptr));
    fusecomm_comm_destroy(std::exchange(world_, nullptr));
  }
  const fusecomm_call_options options{
      .struct_size = sizeof(options), .label = "JAX's exit", .timeout_seconds = seconds};
  const bool have_all = !has_failed && fusecomm_barrier(exit_, &options, nullptr) == FUSECOMM_OK;
  fusecomm_comm_destroy(std::exchange(exit_, nullptr));
  return have_all;
}

Group& Job::MakeGroup(std::span<const int64_t> devices) {
  const std::shared_lock alive(lifetime_);
  std::list<Group> made(1);
  Group& group = made.front();
  std::vector<int>& members = group.members;
  for (const int64_t device : devices)
    members.push_back(std::ranges::find(devices_, device) - devices_.begin());
  group.rank = std::ranges::find(members, fusecomm_comm_rank(world_)) - members.begin();

  const fusecomm_comm_options options{
      .struct_size = sizeof(options), .log = Log, .log_context = &group};
  if (fusecomm_comm_create_group(world_, members.data(), members.size(), &options, &group.comm) !=
      FUSECOMM_OK) {
    const std::string message = fusecomm_last_error();
    // The members first meet through the world, whose messages need no renumbering.
    const bool is_of_world = fusecomm_comm_check(world_) != FUSECOMM_OK;
    const std::string cause = Explain(message, is_of_world ? std::span<const int>() : members);
    const bool is_relayed = message.find(kCause) != std::string::npos;
    Fail(is_relayed ? cause : kOnlySome + ("the group " + Listed(members)) + ": " + cause);
  }

  const std::lock_guard lock(mutex_);
  if (!failure_.empty()) fusecomm_comm_abort(group.comm, (kCause + failure_).c_str());
  groups_.splice(groups_.end(), made);
  return group;
}

void Job::DestroyGroup(Group& group) {
  const std::lock_guard alive(lifetime_);
  const std::lock_guard lock(mutex_);
  fusecomm_comm_destroy(group.comm);
  groups_.remove_if([&](const Group& each) { return &each == &group; });
}

std::string Job::failure() {
  const std::lock_guard lock(mutex_);
  return failure_;
}

std::string Job::Explain(const std::string& message, std::span<const int> members) {
  const size_t cause = message.find(kCause);
  if (cause != std::string::npos) return message.substr(cause + std::strlen(kCause));
  return WithWorldRanks(message, members);
}

// Logs stalls, and the job's failure, which always reaches the world. Start-up has been logged.
void Job::Log(fusecomm_log_level level, const char* message, void* context) {
  const auto* const group = static_cast<const Group*>(context);
  // Without the tag of this rank's number in the group, and the calls that formed groups.
  std::string text = message;
  text.erase(0, text.find(' ') + 1);
  text = text.substr(0, text.find(". The last calls here"));
  if (level == FUSECOMM_LOG_WARNING && text.find(" has waited ") != std::string::npos) {
    text =
        group != nullptr ? WithWorldRanks(text, group->members) : kOnlySome + ("a group: " + text);
  } else if (level == FUSECOMM_LOG_ERROR && group == nullptr) {
    text = kCause + Explain(text, {});
  } else {
    return;
  }
  fusecomm_log_to_descriptor(level, text.c_str(), std::bit_cast<void*>(TheJob().log_));
}

void Job::Fail(const std::string& message) {
  const std::lock_guard lock(mutex_);
  if (!failure_.empty()) return;
  failure_ = message;
  const std::string reason = kCause + message;
  fusecomm_comm_abort(world_, reason.c_str());
  for (Group& group : groups_) fusecomm_comm_abort(group.comm, reason.c_str());
}

// XLA's interface has no place for a context, and its threads may outlive static destructors.
Job& TheJob() {
  static Job& job = *new Job;
  return job;
}

}  // namespace fusecomm::jax
