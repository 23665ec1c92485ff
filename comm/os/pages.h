// The pages behind this process's memory. All of this is advice, which the system may refuse.
#pragma once

#include <cstddef>
#include <span>

namespace fusecomm {

// Whether it is known that writing to `address` must first fault a page in.
bool LacksPage(const std::byte* address);

// Faults in the pages that a write to all of `memory` would. It changes no byte.
void PopulateForWriting(std::span<std::byte> memory);

}  // namespace fusecomm
