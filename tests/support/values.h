// Typed values in host or device memory.
#pragma once

#include <cstring>
#include <memory>
#include <vector>

#include "tests/support/ranks.h"
#include "tools/measure/buffers.h"

namespace fusecomm::test {

using Floats = std::vector<float>;

template <typename T>
void Put(const Rank& self, void* target, const std::vector<T>& values) {
  if (values.empty()) return;
  tools::WriteMemory(self.world.memory, static_cast<std::byte*>(target),
                     reinterpret_cast<const std::byte*>(values.data()), values.size() * sizeof(T));
}

template <typename T = float>
std::vector<T> Fetch(const Rank& self, const void* source, size_t count) {
  std::vector<T> values(count);
  if (count > 0)
    std::memcpy(values.data(),
                tools::ReadMemory(self.world.memory, static_cast<const std::byte*>(source),
                                  count * sizeof(T)),
                count * sizeof(T));
  return values;
}

// Collective, with equal sizes.
template <typename T>
std::shared_ptr<std::byte> BufferOf(Rank& self, const std::vector<T>& values) {
  std::shared_ptr<std::byte> buffer =
      tools::AllocateBuffer(self.comm(), values.size() * sizeof(T), self.world.memory, false);
  Put(self, buffer.get(), values);
  return buffer;
}

}  // namespace fusecomm::test
