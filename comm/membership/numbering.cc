#include "comm/membership/numbering.h"

#include <algorithm>
#include <numeric>

#include "comm/core/wire.h"

namespace fusecomm {

Numbering Numbering::Fresh(int size) {
  Numbering fresh{std::vector<int>(size), size};
  std::iota(fresh.originals.begin(), fresh.originals.end(), 0);
  return fresh;
}

Numbering Numbering::Keeping(std::span<const int> ranks) const {
  Numbering kept{.issued = issued};
  for (const int rank : ranks) kept.originals.push_back(originals[rank]);
  return kept;
}

int Numbering::Admit(std::optional<int> replacing) {
  const auto is_taken = [this](int each) { return std::ranges::binary_search(originals, each); };
  int number = replacing.value_or(issued);
  if (replacing && (number >= issued || is_taken(number))) {
    for (number = 0; is_taken(number);) ++number;
  }
  issued = std::max(issued, number + 1);
  const auto place = originals.insert(std::ranges::lower_bound(originals, number), number);
  return static_cast<int>(place - originals.begin());
}

std::string Numbering::Encode() const {
  WireWriter writer;
  writer.Number(issued);
  for (const int each : originals) writer.Number(each);
  return writer.bytes();
}

Numbering Numbering::Decode(std::string_view bytes) {
  WireReader reader(bytes);
  Numbering numbering{.issued = static_cast<int>(reader.Number())};
  while (!reader.done()) numbering.originals.push_back(static_cast<int>(reader.Number()));
  return numbering;
}

}  // namespace fusecomm
