// What this process can learn about the machine it runs on.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "comm/os/status.h"

namespace fusecomm {

// Equal for processes under one running kernel, which therefore compete for its cores.
std::string KernelIdentity();

// Equal for processes that share a loopback interface.
std::string NetworkIdentity();

// Equal for processes that can hand each other memory: one kernel, network namespace and user.
std::string SharingIdentity();

// The cores that this thread may run on, in ascending order.
std::vector<int> AllowedCores();

// How many cores' worth of time the control group grants, if it sets a quota.
std::optional<double> CoreQuota();

// What can still be allocated without swapping or breaking the control group's limit.
size_t AvailableMemoryBytes();

// Fails unless this process can map `bytes` more. For libraries that crash or mislead instead.
absl::Status CheckSpareAddressSpace(size_t bytes);

size_t LastLevelCacheBytes();

// The variable's value, unless it is unset or empty.
std::optional<std::string> EnvironmentVariable(const char* name);

uint64_t RandomIdentity();

// Changes in the child of a fork, whose copies of our objects belong to the parent.
uint32_t ForkGeneration();

}  // namespace fusecomm
