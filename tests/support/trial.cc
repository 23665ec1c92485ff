#include "tests/support/trial.h"

#include <cmath>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "tests/support/ranks.h"
#include "tools/measure/buffers.h"

namespace fusecomm::test {
namespace {

constexpr size_t kGuardBytes = 256;
constexpr std::byte kGuard{0xa5};

}  // namespace

const std::vector<std::string>& AllCollectives() {
  // The round trips of `bench` are programs of several blocking calls.
  static const std::vector<std::string> kNames = absl::StrSplit(
      tools::CollectiveNames(), ", ",
      [](std::string_view name) { return name != "latency" && name != "bandwidth"; });
  return kNames;
}

TrialSpec TrialSpec::Random(std::mt19937_64& random, int ranks, size_t most_bytes) {
  TrialSpec spec{.collective = AllCollectives()[random() % AllCollectives().size()]};
  const bool reduces = spec.collective.find("reduce") != std::string::npos;
  spec.dtype = static_cast<DType>(
      random() % (reduces ? static_cast<size_t>(DType::kInt64) + 1 : kDTypes.size()));
  if (reduces)
    spec.op = static_cast<Op>(
        random() % (IsFloat(spec.dtype) ? static_cast<size_t>(Op::kAnd) : kOpNames.size()));
  if (reduces && IsFloat(spec.dtype) && spec.op <= Op::kAvg && random() % 3 == 0) spec.scale = 0.3;
  // Every order of magnitude is as likely as any other.
  const double magnitude = static_cast<double>(random() % 1000) / 999;
  spec.count =
      (static_cast<size_t>(std::pow(most_bytes, magnitude)) - 1) / ElementBytes(spec.dtype);
  spec.root = static_cast<int>(random() % ranks);
  spec.in_place = random() % 2 == 0;
  spec.misalignment = random() % 2 == 0 ? 0 : random() % 64;
  const std::array<uint64_t, 4> bucket_ranks = {0, 0, ~uint64_t{0}, random()};
  spec.bucket_ranks = bucket_ranks[random() % bucket_ranks.size()];
  spec.seed = random();
  return spec;
}

std::string TrialSpec::Describe() const {
  return absl::StrCat(collective, " of ", count, " x ", Name(dtype), ", ", Name(op), ", root ",
                      root, ", scale ", scale, in_place ? ", in place" : "", ", misaligned by ",
                      misalignment, ", bucket ranks ", absl::Hex(bucket_ranks));
}

Subject::Subject(fusecomm_comm* comm, fusecomm_memory memory, bool fixed_order)
    : comm(comm), memory(memory), fixed_order(fixed_order), hosts(fusecomm_comm_size(comm), 'a') {
  if (memory == FUSECOMM_DEVICE) tools::OpenGpu(comm);
  // Devices reduce all ranks at once, like ranks that are each alone on a host.
  const char own = static_cast<char>('0' + (memory == FUSECOMM_DEVICE
                                                ? fusecomm_comm_rank(comm)
                                                : cpp::Get(fusecomm_comm_get_info, comm).host));
  EXPECT_OK(fusecomm_all_gather(comm, &own, hosts.data(), 1, FUSECOMM_UINT8, nullptr, nullptr));
}

Trial::Trial(const Subject& subject, const TrialSpec& spec)
    : subject_(subject),
      spec_(spec),
      options_{.struct_size = sizeof(options_), .memory = subject.memory, .scale = spec.scale} {
  const int rank = fusecomm_comm_rank(subject.comm);
  case_ = tools::FindCollectiveCase(spec.collective)(
      {subject.comm, rank, fusecomm_comm_size(subject.comm), spec.root,
       static_cast<fusecomm_dtype>(spec.dtype), static_cast<fusecomm_op>(spec.op), &options_},
      spec.count);
  const size_t element = ElementBytes(spec.dtype);
  const size_t half =
      (spec.count + spec.count / 2) * element / kGuardBytes * kGuardBytes + 4 * kGuardBytes;
  if (spec.bucket_ranks != 0)
    bucket_ = tools::AllocateBuffer(subject.comm, 2 * half, subject.memory, true);
  const bool in_bucket = bucket_ != nullptr && (subject.memory == FUSECOMM_DEVICE ||
                                                (spec.bucket_ranks >> rank & 1) != 0);
  memory_ =
      in_bucket ? bucket_ : tools::AllocateBuffer(subject.comm, 2 * half, subject.memory, false);

  size_t misalignment = spec.misalignment * (rank + 1) % 64;
  if (subject.memory == FUSECOMM_DEVICE) misalignment -= misalignment % element;
  in_ = memory_.get() + kGuardBytes + misalignment;
  out_ = in_ + half;
  if (spec.in_place && case_.in_place) {
    out_ = in_ + case_.in_place->second * element;
    in_ += case_.in_place->first * element;
  }
  before_.assign(2 * half, kGuard);
  std::ranges::copy(InputOf(rank, 0, case_.in_count), before_.begin() + (in_ - memory_.get()));
  tools::WriteMemory(subject.memory, memory_.get(), before_.data(), before_.size());
}

Bytes Trial::InputOf(int rank, size_t offset, size_t count) const {
  Bytes input =
      RandomElements(spec_.dtype, offset + count, spec_.seed + rank, !subject_.fixed_order);
  input.erase(input.begin(),
              input.begin() + static_cast<ptrdiff_t>(offset * ElementBytes(spec_.dtype)));
  return input;
}

void Trial::Verify() const {
  const std::byte* const copy = tools::ReadMemory(subject_.memory, memory_.get(), before_.size());
  Bytes after(copy, copy + before_.size());
  for (const tools::CollectiveCase::Stretch& stretch : case_.expected) {
    std::vector<Bytes> inputs;
    for (int rank = 0; rank < static_cast<int>(subject_.hosts.size()); ++rank) {
      if (stretch.source.value_or(rank) == rank)
        inputs.push_back(InputOf(rank, stretch.in_offset, stretch.count));
    }
    const Bytes expected = stretch.source ? inputs[0]
                                          : ReferenceReduce(spec_.dtype, spec_.op, spec_.scale,
                                                            inputs, subject_.hosts);
    const size_t start = out_ - memory_.get() + stretch.out_offset * ElementBytes(spec_.dtype);
    const int64_t wrong = FirstDifference(spec_.dtype, std::span(after).subspan(start), expected);
    Expect(
        wrong < 0,
        absl::StrCat("element ", stretch.out_offset + wrong, " to be right in ", spec_.Describe()),
        __FILE__, __LINE__);
    std::copy_n(&before_[start], expected.size(), &after[start]);
  }
  Expect(after == before_, "nothing but the output to change in " + spec_.Describe(), __FILE__,
         __LINE__);
}

void Trial::Run(const Subject& subject, const TrialSpec& spec) {
  Trial trial(subject, spec);
  const fusecomm_status status = trial.Start(nullptr);
  Expect(status == FUSECOMM_OK, absl::StrCat(spec.Describe(), " to work: ", fusecomm_last_error()),
         __FILE__, __LINE__);
  trial.Verify();
}

}  // namespace fusecomm::test
