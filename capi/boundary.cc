#include "capi/boundary.h"

#include <array>
#include <cmath>

namespace fusecomm::capi {
namespace {

struct StatusKind {
  absl::StatusCode code;
  const char* name;
};

// In the order of fusecomm_status.
constexpr auto kStatusKinds = std::to_array<StatusKind>({
    {absl::StatusCode::kOk, "ok"},
    {absl::StatusCode::kInvalidArgument, "invalid argument"},
    {absl::StatusCode::kFailedPrecondition, "mismatch"},
    {absl::StatusCode::kUnavailable, "peer lost"},
    {absl::StatusCode::kDeadlineExceeded, "timeout"},
    {absl::StatusCode::kAborted, "aborted"},
    {absl::StatusCode::kResourceExhausted, "out of resources"},
    {absl::StatusCode::kUnimplemented, "unsupported"},
    {absl::StatusCode::kUnknown, "system error"},
    {absl::StatusCode::kOutOfRange, "pending"},
    {absl::StatusCode::kDataLoss, "state lost"},
    {absl::StatusCode::kCancelled, "cancelled"},
});

// Not a string, so that it still works when memory has run out or the thread is ending.
thread_local std::array<char, 2048> last_error;

static_assert(static_cast<int>(DType::kComplex128) == FUSECOMM_COMPLEX128);
static_assert(static_cast<int>(Op::kXor) == FUSECOMM_BXOR);
static_assert(static_cast<int>(MemoryKind::kDevice) == FUSECOMM_DEVICE);

absl::Status CheckDisplacements(const Call& call) {
  using enum Collective;
  if (call.in_displacements != nullptr && call.collective != kUnevenAllToAll &&
      call.collective != kUnevenScatter)
    return Invalid("in_displacements apply only to scatterv and alltoallv");
  if (call.out_displacements != nullptr && call.collective != kUnevenAllToAll &&
      call.collective != kUnevenGather && (call.collective != kAllGather || call.counts.empty()))
    return Invalid("out_displacements apply only to all_gatherv, gatherv and alltoallv");
  return absl::OkStatus();
}

}  // namespace

fusecomm_status CodeOf(const absl::Status& status) {
  const auto* kind = std::ranges::find(kStatusKinds, status.code(), &StatusKind::code);
  return kind == kStatusKinds.end() ? FUSECOMM_SYSTEM_ERROR
                                    : static_cast<fusecomm_status>(kind - kStatusKinds.begin());
}

absl::Status StatusOf(fusecomm_status code, std::string_view message) {
  const bool known = static_cast<size_t>(code) < kStatusKinds.size();
  return {known ? kStatusKinds[code].code : absl::StatusCode::kUnknown, message};
}

fusecomm_status Report(const absl::Status& failure) noexcept {
  last_error[failure.message().copy(last_error.data(), last_error.size() - 1)] = '\0';
  return CodeOf(failure);
}

absl::Status CheckStructSize(size_t struct_size) {
  constexpr size_t kLargest = 4096;
  if (struct_size >= sizeof(size_t) && struct_size <= kLargest &&
      struct_size % sizeof(int32_t) == 0) {
    return absl::OkStatus();
  }
  return Invalid("struct_size is ", struct_size, "; set it to the sizeof of the struct");
}

absl::StatusOr<BufferLocation> LocationOf(fusecomm_memory memory, void* stream) {
  if (memory == FUSECOMM_HOST || memory == FUSECOMM_DEVICE)
    return BufferLocation{static_cast<MemoryKind>(memory), stream};
  return Invalid("memory is ", memory, "; it must be FUSECOMM_HOST or FUSECOMM_DEVICE");
}

absl::StatusOr<sharp::Mode> SharpModeOf(fusecomm_sharp choice, const Settings& settings) {
  if (choice == FUSECOMM_SHARP_DATA_PARALLEL) return settings.data_parallel_sharp;
  if (choice >= FUSECOMM_SHARP_OFF && choice <= FUSECOMM_SHARP_REQUIRE)
    return static_cast<sharp::Mode>(choice - FUSECOMM_SHARP_OFF);
  return Invalid("sharp ", choice, " is not one of the FUSECOMM_SHARP_* values");
}

absl::StatusOr<Duration> TimeoutOf(double seconds) {
  if (std::isnan(seconds) || seconds < 0) return Invalid("the timeout is ", seconds, " seconds");
  return FromSeconds(seconds);
}

absl::StatusOr<CallOptions> ReadCallOptions(const fusecomm_call_options* given, Call& call) {
  FUSECOMM_ASSIGN_OR_RETURN(const fusecomm_call_options known, ReadSized(given));
  if (known.scale != 0) call.scale = known.scale;
  if (known.label != nullptr) call.label = known.label;
  if (known.unused != 0) return UnknownOption();
  call.in_displacements = known.in_displacements;
  call.out_displacements = known.out_displacements;
  FUSECOMM_RETURN_IF_ERROR(CheckDisplacements(call));
  CallOptions options{.same_dtype = known.same_dtype != 0,
                      .same_count = known.same_count != 0,
                      .urgent = known.urgent != 0};
  FUSECOMM_ASSIGN_OR_RETURN(options.location, LocationOf(known.memory, known.stream));
  FUSECOMM_ASSIGN_OR_RETURN(options.timeout, TimeoutOf(known.timeout_seconds));
  return options;
}

}  // namespace fusecomm::capi

const char* fusecomm_version(void) { return FUSECOMM_VERSION; }

const char* fusecomm_last_error(void) { return fusecomm::capi::last_error.data(); }

const char* fusecomm_status_name(fusecomm_status status) {
  using fusecomm::capi::kStatusKinds;
  return static_cast<size_t>(status) < kStatusKinds.size() ? kStatusKinds[status].name
                                                           : "unknown status";
}

size_t fusecomm_dtype_bytes(fusecomm_dtype dtype) {
  const fusecomm::DType known{dtype};
  return IsValid(known) ? ElementBytes(known) : 0;
}
