#include "comm/memory/cuda/launcher.h"

#include <algorithm>

#include "comm/core/numbers.h"

extern "C" const unsigned char fusecomm_embedded_kernels[];  // NOLINT
extern "C" const size_t fusecomm_embedded_kernels_bytes;     // NOLINT

namespace fusecomm::cuda {

absl::StatusOr<Launcher> Launcher::Load(const Driver& driver) {
  if (fusecomm_embedded_kernels_bytes == 0) {
    return Unsupported(
        "this fusecomm was built without nvcc; build it again with CUDA_HOME set or nvcc on PATH");
  }
  Module module = nullptr;
  FUSECOMM_RETURN_IF_ERROR(
      driver.Check("load the kernels (they need sm_80 or later, and a driver as new as their nvcc)",
                   driver.cuModuleLoadData(&module, fusecomm_embedded_kernels)));
  Launcher launcher(driver);
  for (const auto& [name, kernel] : {std::pair("CopyShort", &launcher.copy_short_),
                                     {"CopyLong", &launcher.copy_long_},
                                     {"Reduce", &launcher.reduce_},
                                     {"Squares", &launcher.squares_},
                                     {"GuardShort", &launcher.guard_short_},
                                     {"GuardLong", &launcher.guard_long_}}) {
    FUSECOMM_RETURN_IF_ERROR(
        driver.Check("find a kernel", driver.cuModuleGetFunction(kernel, module, name)));
  }
  return launcher;
}

absl::Status Launcher::Launch(Function kernel, size_t blocks, Stream stream, void* first,
                              void* second) const {
  if (blocks == 0) return absl::OkStatus();
  std::array<void*, 2> arguments = {first, second};
  return driver_->Check(
      "launch a kernel",
      driver_->cuLaunchKernel(kernel, static_cast<unsigned>(blocks), 1, 1, kThreads, 1, 1, 0,
                              stream, arguments.data(), nullptr));
}

absl::Status Launcher::Copy(const CopyList& copies, Scaling scaling, Stream stream) const {
  return CopyEntries({copies.from, copies.to, scaling, copies.add}, copies.entries, stream);
}

absl::Status Launcher::Scale(const Elements& target, const std::byte* source, Scaling scaling,
                             Stream stream) const {
  const CopyList::Entry entry{source, target.data, target.count};
  return CopyEntries({target.dtype, target.dtype, scaling}, {&entry, 1}, stream);
}

absl::Status Launcher::CopyEntries(TableHead head, std::span<const CopyList::Entry> entries,
                                   Stream stream) const {
  size_t count_factor = 1;
  if (head.from == head.to && !head.add && head.scaling.none()) {
    count_factor = ElementBytes(head.from);
    head.from = head.to = DType::kUint8;
  }
  const size_t elements_a_block = kThreads * kVectorBytes * kVectorsAThread /
                                  std::max(ElementBytes(head.from), ElementBytes(head.to));

  LongTable table;  // A short table is the start of a long one.
  while (!entries.empty()) {
    table.head = head;
    size_t blocks = 0;
    for (; !entries.empty() && table.head.entries < table.entries.size();
         entries = entries.subspan(1)) {
      const size_t count = entries[0].count * count_factor;
      if (count == 0) continue;
      table.entries[table.head.entries++] = {entries[0].from, entries[0].to, count, blocks};
      blocks += CeilDiv(count, elements_a_block);
    }
    const bool is_short = table.head.entries <= std::tuple_size_v<decltype(ShortTable::entries)>;
    FUSECOMM_RETURN_IF_ERROR(Launch(is_short ? copy_short_ : copy_long_, blocks, stream, &table));
  }
  return absl::OkStatus();
}

absl::Status Launcher::Reduce(ReduceParams params, Stream stream) const {
  return Launch(reduce_, CeilDiv(params.count, kThreads), stream, &params);
}

absl::Status Launcher::AddSquares(std::span<const Elements> ranges, std::byte* sums,
                                  Stream stream) const {
  while (!ranges.empty()) {
    ShortTable table{.head = {.from = ranges[0].dtype}};
    for (; !ranges.empty() && ranges[0].dtype == table.head.from &&
           table.head.entries < table.entries.size();
         ranges = ranges.subspan(1)) {
      table.entries[table.head.entries++] = {.from = ranges[0].data, .count = ranges[0].count};
    }
    FUSECOMM_RETURN_IF_ERROR(
        Launch(squares_, kSquareSums / kThreads, stream, &table, static_cast<void*>(&sums)));
  }
  return absl::OkStatus();
}

absl::Status Launcher::Guard(GuardHead head, std::span<const Bytes> outputs, Stream stream) const {
  LongGuard params;  // A short one is the start of a long one.
  do {
    const size_t taken = std::min(outputs.size(), params.outputs.size());
    std::ranges::copy(outputs.first(taken), params.outputs.begin());
    outputs = outputs.subspan(taken);
    params.head = {head.opened, head.failed, outputs.empty() ? head.count : nullptr,
                   static_cast<unsigned>(taken)};
    const bool is_short = taken <= std::tuple_size_v<decltype(ShortGuard::outputs)>;
    FUSECOMM_RETURN_IF_ERROR(Launch(is_short ? guard_short_ : guard_long_, 1, stream, &params));
  } while (!outputs.empty());
  return absl::OkStatus();
}

}  // namespace fusecomm::cuda
