// Sizes, counts, dtypes and operators, as people write them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "comm/core/dtype.h"
#include "comm/os/status.h"

namespace fusecomm::tools {

// "4096", "32M", "1.5 GiB", "32mb": all powers of 1024, as in nccl-tests.
absl::StatusOr<size_t> ParseBytes(std::string_view text);

// "524288", "524,288", "524_288", "3e11", or "300B" with k, M, B or G, T as powers of 1000 and Ki,
// Mi, Gi as powers of 1024. It must be a whole number.
absl::StatusOr<int64_t> ParseCount(std::string_view text);

// "float32", "torch.float32", "F32", "fp32", "dtype('float32')", "<f4", ...
absl::StatusOr<DType> ParseDType(std::string_view text);

absl::StatusOr<Op> ParseOp(std::string_view text);

// The elements of "768x2304", "(768, 2304)", "torch.Size([768, 2304])", "768", "[]", ...
absl::StatusOr<size_t> ParseShape(std::string_view text);

}  // namespace fusecomm::tools
