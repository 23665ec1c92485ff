// Prints the MiB that a rank takes beyond its gradients, under `fusecomm run`: sync_memory [bound]
#include <cstdio>
#include <cstring>
#include <fstream>
#include <string>
#include <vector>

#include "fusecomm.hpp"

namespace {

namespace cpp = fusecomm::cpp;

constexpr size_t kTensors = 120;
constexpr size_t kTensorBytes = 4'000'000;

// Shared pages count in equal parts for those who use them. Pages of files, such as code, do not.
double ProportionalBytes() {
  std::ifstream rollup("/proc/self/smaps_rollup");
  double total = 0;
  for (std::string word; rollup >> word;) {
    if (double kib = 0; (word == "Pss_Anon:" || word == "Pss_Shmem:") && rollup >> kib)
      total += kib;
  }
  return total * 1024;
}

}  // namespace

int main(int argc, char** /*argv*/) {
  const bool bound = argc > 1;
  const double before = ProportionalBytes();
  const cpp::Comm comm = cpp::Create(fusecomm_comm_create, nullptr);
  const std::vector<fusecomm_tensor> tensors(kTensors, {.count = kTensorBytes / sizeof(float)});
  const fusecomm_sync_options options{.struct_size = sizeof(options), .bound = bound ? 1 : 0};
  std::vector<std::byte> own(bound ? kTensors * kTensorBytes : 0);
  const auto sync =
      cpp::Create(fusecomm_sync_create, comm.get(), tensors.data(), kTensors, &options);
  for (size_t i = kTensors; i-- > 0;) {
    if (bound) {
      cpp::Check(fusecomm_sync_bind(sync.get(), i, &own[i * kTensorBytes]));
    } else {
      std::memset(cpp::Get(fusecomm_sync_view, sync.get(), i), 0, kTensorBytes);
    }
    cpp::Check(fusecomm_sync_mark_ready(sync.get(), i));
  }
  cpp::Check(fusecomm_sync_finish(sync.get()));
  cpp::Check(fusecomm_barrier(comm.get(), nullptr, nullptr));
  double beyond = ProportionalBytes() - before - kTensors * kTensorBytes;
  cpp::Check(fusecomm_all_reduce(comm.get(), &beyond, &beyond, 1, FUSECOMM_FLOAT64, FUSECOMM_AVG,
                                 nullptr, nullptr));
  if (fusecomm_comm_rank(comm.get()) == 0) std::printf("%.1f\n", beyond / (1 << 20));
}
