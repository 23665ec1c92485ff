// Bootstrap through a host framework's key-value store.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "comm/bootstrap/bootstrap.h"
#include "comm/bootstrap/launcher.h"

namespace fusecomm {

class Store {
 public:
  virtual ~Store() = default;
  virtual absl::Status Set(const std::string& key, std::string_view value) = 0;
  // Does not wait for the key.
  virtual absl::StatusOr<std::optional<std::string>> Get(const std::string& key) = 0;
};

// The same ranks may use one store for one communicator after another.
std::unique_ptr<Bootstrap> MakeStoreBootstrap(Store& store, const RankInfo& rank_info);

}  // namespace fusecomm
