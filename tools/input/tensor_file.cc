#include "tools/input/tensor_file.h"

#include <algorithm>
#include <filesystem>
#include <fstream>

#include "absl/strings/match.h"
#include "comm/core/text.h"
#include "comm/core/wire.h"
#include "tools/input/safetensors.h"
#include "tools/input/tensor_table.h"

namespace fusecomm::tools {
namespace {

constexpr size_t kMaxTableBytes = 512 * kMiB;
constexpr size_t kLengthBytes = sizeof(uint64_t);

// Reads on until `bytes` has `length` bytes or the file ends.
void ReadUpTo(std::istream& file, std::string& bytes, size_t length) {
  while (file && bytes.size() < length) {
    const size_t had = bytes.size();
    bytes.resize(std::min(length, had + kMiB));
    file.read(bytes.data() + had, static_cast<std::streamsize>(bytes.size() - had));
    bytes.resize(had + file.gcount());
  }
}

absl::StatusOr<StoredTensors> ReadSafetensors(std::istream& file, std::string& bytes) {
  if (bytes.starts_with("version h")) return Invalid("it is a Git LFS pointer; run git lfs pull");
  const uint64_t length = WireReader(bytes).Number();
  if (length == 0 || length > kMaxSafetensorsHeaderBytes) {
    return Invalid("it is not a safetensors file: its header would have ", length,
                   " bytes, and the limit is ", kMaxSafetensorsHeaderBytes);
  }
  ReadUpTo(file, bytes, kLengthBytes + length);
  if (bytes.size() < kLengthBytes + length) {
    return Invalid("it ends inside its safetensors header of ", length,
                   " bytes; is the download complete?");
  }
  return ParseSafetensorsHeader(std::string_view(bytes).substr(kLengthBytes, length));
}

}  // namespace

absl::StatusOr<StoredTensors> ReadTensorFile(const std::string& path) {
  std::error_code ignored;
  std::ifstream file(path == "-" ? "/dev/stdin" : path, std::ios::binary);
  if (!file) return Invalid(ErrnoError(absl::StrCat("open ", path)).message());

  std::string bytes;
  ReadUpTo(file, bytes, kLengthBytes + 1);
  if (bytes.starts_with("PK\x03\x04")) {
    return Invalid(path,
                   " is a zip archive, such as a workbook or a .pt checkpoint; give a TSV, CSV or "
                   ".safetensors file");
  }
  if (absl::EndsWithIgnoreCase(path, ".safetensors") ||
      bytes.ends_with(std::string_view("\0\0\0\0{", 5))) {
    absl::StatusOr<StoredTensors> tensors = ReadSafetensors(file, bytes);
    if (!tensors.ok()) return WithContext(path, tensors.status());
    return tensors;
  }
  const uintmax_t known_bytes = std::filesystem::file_size(path, ignored);
  const bool too_large = !ignored && known_bytes > kMaxTableBytes;
  if (!too_large) ReadUpTo(file, bytes, kMaxTableBytes + 1);
  if (too_large || bytes.size() > kMaxTableBytes) {
    return Invalid(path, " is over the limit of ", FormatBytes(kMaxTableBytes),
                   " for a table of tensors");
  }
  FUSECOMM_ASSIGN_OR_RETURN(std::vector<Tensor> listed, ParseTensorTable(bytes, path));
  return StoredTensors::Listed(std::move(listed));
}

}  // namespace fusecomm::tools
