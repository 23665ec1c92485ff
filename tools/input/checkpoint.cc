#include "tools/input/checkpoint.h"

#include <filesystem>
#include <fstream>
#include <map>
#include <nlohmann/json.hpp>
#include <set>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "tools/input/encoding.h"
#include "tools/input/safetensors.h"
#include "tools/input/tensor_file.h"

namespace fusecomm::tools {
namespace {

using Path = std::filesystem::path;

// So that part-10 follows part-9.
struct ByNumbers {
  bool operator()(const std::string& a, const std::string& b) const {
    return strverscmp(a.c_str(), b.c_str()) < 0;
  }
};

class Reader {
 public:
  absl::Status Read(const std::string& path) {
    std::error_code ignored;
    if (std::filesystem::is_directory(path, ignored)) return ReadFolder(path);
    return absl::EndsWithIgnoreCase(path, ".json") ? ReadIndex(path) : ReadFile(path);
  }

  absl::StatusOr<StoredTensors> Finish() && {
    if (const auto repeat = ends_.size() > 1 ? FindRepeatedName(tensors_) : std::nullopt) {
      return Invalid("'", tensors_[repeat->first].name, "' is in both ",
                     ends_.upper_bound(repeat->first)->second, " and ",
                     ends_.upper_bound(repeat->second)->second, "; name the files of one model");
    }
    return StoredTensors{std::move(tensors_), std::move(roles_)};
  }

 private:
  absl::Status ReadFile(const std::string& path) {
    FUSECOMM_ASSIGN_OR_RETURN(StoredTensors read, ReadTensorFile(path));
    if (tensors_.size() + read.tensors.size() > kMaxTensors && !tensors_.empty())
      return Invalid(path, " takes the tensors over the limit of ", kMaxTensors);
    std::ranges::move(read.tensors, std::back_inserter(tensors_));
    std::ranges::copy(read.roles, std::back_inserter(roles_));
    ends_[tensors_.size()] = path;
    return absl::OkStatus();
  }

  static absl::StatusOr<nlohmann::json> WeightMapOf(const std::string& path) {
    std::error_code error;
    const uintmax_t bytes = std::filesystem::file_size(path, error);
    if (error) return Invalid("cannot open it: ", error.message());
    if (bytes > kMaxSafetensorsHeaderBytes)
      return Invalid("it is over the limit of ", kMaxSafetensorsHeaderBytes, " bytes for an index");
    std::ifstream file(path, std::ios::binary);
    FUSECOMM_ASSIGN_OR_RETURN(const std::string text,
                              DecodeText(std::string(std::istreambuf_iterator<char>(file), {})));
    nlohmann::json index;
    try {
      index = nlohmann::json::parse(text);
    } catch (const nlohmann::json::exception& invalid) {
      return Invalid("it is not valid JSON: ", invalid.what());
    }
    if (!index.is_object() || !index["weight_map"].is_object() || index["weight_map"].empty())
      return Invalid("it is no index of safetensors files, since it has no weight_map");
    return std::move(index["weight_map"]);
  }

  absl::Status ReadIndex(const std::string& path) {
    const absl::StatusOr<nlohmann::json> weight_map = WeightMapOf(path);
    if (!weight_map.ok()) return WithContext(path, weight_map.status());
    std::map<std::string, std::set<std::string>, ByNumbers> files;
    for (const auto& [name, file] : weight_map->items()) {
      if (!file.is_string())
        return Invalid(path, ": the weight_map names no file for '", name, "'");
      files[file].insert(name);
    }
    for (auto& [file, names] : files) {
      const size_t first = tensors_.size();
      FUSECOMM_RETURN_IF_ERROR(WithContext(path, ReadFile(Path(path).parent_path() / file)));
      for (const Tensor& tensor : std::span(tensors_).subspan(first)) names.erase(tensor.name);
      if (!names.empty())
        return Invalid(path, " lists '", *names.begin(), "', which ", file, " lacks");
    }
    return absl::OkStatus();
  }

  absl::Status ReadFolder(const Path& folder) {
    std::set<std::string, ByNumbers> indexes;
    std::set<std::string, ByNumbers> files;
    std::error_code error;
    for (const auto& entry : std::filesystem::directory_iterator(folder, error)) {
      if (entry.path().filename().string().starts_with('.'))
        continue;  // As macOS leaves in archives.
      if (absl::EndsWithIgnoreCase(entry.path().string(), ".safetensors.index.json"))
        indexes.insert(entry.path());
      if (absl::EndsWithIgnoreCase(entry.path().string(), ".safetensors"))
        files.insert(entry.path());
    }
    if (error) return Invalid("cannot open ", folder.string(), ": ", error.message());
    if (indexes.size() > 1)
      return Invalid(folder.string(), " has several indexes; name one of ",
                     absl::StrJoin(indexes, ", "));
    if (!indexes.empty()) return ReadIndex(*indexes.begin());
    if (files.empty())
      return Invalid(
          folder.string(),
          " is a folder with no .safetensors file and no index of any; name a file in it");
    for (const std::string& file : files) {
      FUSECOMM_RETURN_IF_ERROR(CheckSiblings(file, files.size()));
      FUSECOMM_RETURN_IF_ERROR(ReadFile(file));
    }
    return absl::OkStatus();
  }

  // Without an index, only a name such as model-00001-of-00004.safetensors shows a missing part.
  static absl::Status CheckSiblings(const Path& file, size_t found) {
    const std::string name = file.stem();
    const size_t of = name.rfind("-of-");
    size_t parts = 0;
    if (of == std::string::npos || !absl::SimpleAtoi(name.substr(of + 4), &parts) || parts <= found)
      return absl::OkStatus();
    return Invalid(file.string(), " is one of ", parts, " files, but its folder has ", found,
                   "; is the download complete?");
  }

  std::vector<Tensor> tensors_;
  std::vector<Role> roles_;
  std::map<size_t, std::string> ends_;  // Each file, by the number of tensors after it.
};

}  // namespace

absl::StatusOr<StoredTensors> ReadCheckpoint(const std::vector<std::string>& paths) {
  Reader reader;
  for (const std::string& path : paths) FUSECOMM_RETURN_IF_ERROR(reader.Read(path));
  return std::move(reader).Finish();
}

}  // namespace fusecomm::tools
