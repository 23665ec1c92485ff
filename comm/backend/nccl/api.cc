#include "comm/backend/nccl/api.h"

#include "comm/os/shared_library.h"

namespace fusecomm::nccl {
namespace {

// The first with ncclMemAlloc and ncclCommRegister.
constexpr int kOldestVersion = 21900;

absl::StatusOr<Api> Load() {
  FUSECOMM_ASSIGN_OR_RETURN(SharedLibrary library,
                            SharedLibrary::Open("libnccl.so.2", "FUSECOMM_NCCL_LIBRARY"));
  Api api{.path = library.path()};
#define FUSECOMM_BIND(function, ...) library.Bind(#function, api.function);
  FUSECOMM_NCCL_FUNCTIONS(FUSECOMM_BIND)
#undef FUSECOMM_BIND
  library.Bind("ncclGetErrorString", api.error_string);
  library.Bind("ncclGetLastError", api.last_error);
  if (api.ncclGetVersion == nullptr) return library.status();

  api.ncclGetVersion(&api.version_code);
  api.version = absl::StrCat(api.version_code / 10000, ".", api.version_code / 100 % 100, ".",
                             api.version_code % 100);
  if (api.version_code < kOldestVersion)
    return Unsupported(api.path, " is NCCL ", api.version, "; install 2.19 or later");
  FUSECOMM_RETURN_IF_ERROR(library.status());
  return api;
}

}  // namespace

absl::StatusOr<const Api*> Api::Get() {
  static const auto& loaded = *new absl::StatusOr<Api>(Load());
  if (!loaded.ok()) return WithContext("NCCL cannot be used", loaded.status());
  return &*loaded;
}

absl::Status Api::Check(std::string_view attempt, int result) const {
  if (result == 0 || result == kInProgress) return absl::OkStatus();
  const std::string_view detail = last_error(nullptr);
  return SystemFailure("NCCL cannot ", attempt, ": ", error_string(result),
                       detail.empty() ? "" : ": ", detail);
}

std::optional<int> TypeOf(DType dtype) {
  switch (dtype) {
    case DType::kInt8:
      return 0;
    case DType::kUint8:
      return kBytes;
    case DType::kInt32:
      return 2;
    case DType::kInt64:
      return 4;
    case DType::kFloat16:
      return 6;
    case DType::kFloat32:
      return 7;
    case DType::kFloat64:
      return 8;
    case DType::kBFloat16:
      return 9;
    default:
      return std::nullopt;
  }
}

std::optional<int> OpOf(Op op, DType dtype) {
  if (op == Op::kSum) return 0;
  if (op == Op::kProd) return 1;
  // Its min and max of floats drop NaNs.
  if (IsFloat(dtype) || IsBitwise(op) || op == Op::kAvg) return std::nullopt;
  return op == Op::kMax ? 2 : 3;
}

}  // namespace fusecomm::nccl
