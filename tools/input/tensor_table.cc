#include "tools/input/tensor_table.h"

#include <algorithm>
#include <optional>

#include "absl/strings/ascii.h"
#include "tools/input/encoding.h"
#include "tools/input/text_rows.h"
#include "tools/input/values.h"

namespace fusecomm::tools {
namespace {

using Row = std::vector<std::string>;

// A title or notes may come before the header, but not without end.
constexpr size_t kLastHeaderLine = 100;

struct Header {
  char separator;
  Row cells;
  size_t name;
  size_t shape;
  std::optional<size_t> dtype;
};

// Through memchr, which is several times as fast as std::count.
size_t LineEnds(std::string_view text) {
  size_t count = 0;
  for (size_t at = text.find('\n'); at != std::string_view::npos; at = text.find('\n', at + 1))
    ++count;
  return count;
}

std::string Letters(std::string_view cell) {
  std::string letters = absl::AsciiStrToLower(cell);
  std::erase_if(letters, [](char letter) { return !absl::ascii_isalnum(letter); });
  return letters;
}

// The column with the first of these titles that occurs.
absl::StatusOr<std::optional<size_t>> FindColumn(const Row& cells,
                                                 std::initializer_list<std::string_view> titles) {
  for (const std::string_view title : titles) {
    const auto matches = std::ranges::count(cells, title, Letters);
    if (matches > 1) return Invalid("two columns are called '", title, "'");
    if (matches == 1) return std::ranges::find(cells, title, Letters) - cells.begin();
  }
  return std::nullopt;
}

absl::StatusOr<std::optional<Header>> AsHeader(std::string_view line) {
  for (const char separator : {'\t', ',', ';', '|', ' '}) {
    std::string_view rest = line;
    const absl::StatusOr<Row> cells = TakeRow(rest, separator);
    if (!cells.ok()) continue;
    const auto name = FindColumn(*cells, {"name", "tensorname", "parametername", "paramname",
                                          "tensor", "parameter", "param"});
    const auto shape = FindColumn(*cells, {"shape", "tensorshape", "dims", "dimensions"});
    const auto dtype = FindColumn(*cells, {"dtype", "datatype", "type", "precision"});
    if (name.value_or(0) == std::nullopt || shape.value_or(0) == std::nullopt) continue;
    for (const auto* column : {&name, &shape, &dtype}) FUSECOMM_RETURN_IF_ERROR(column->status());
    // A sentence such as "name and shape of each tensor" is a title, not a header.
    if (separator == ' ' && std::ranges::any_of(*cells, [](const std::string& cell) {
          return cell == "and" || cell == "of";
        }))
      continue;
    return Header{separator, *cells, name->value_or(0), shape->value_or(0), *dtype};
  }
  return std::nullopt;
}

// Empty rows, the rule under a Markdown header, and the header again where files were joined.
bool IsFiller(const Row& row, const Header& header) {
  return row == header.cells || std::ranges::all_of(row, [](const std::string& cell) {
           return cell.find_first_not_of("-=: ") == std::string::npos;
         });
}

absl::StatusOr<Tensor> TensorOf(Row row, const Header& header) {
  while (row.size() > header.cells.size() && row.back().empty()) row.pop_back();
  if (row.size() > header.cells.size()) {
    return Invalid("the row has ", row.size(), " cells, but the header has ", header.cells.size(),
                   "; write a shape as 768x2304, or put it in brackets or quotes");
  }
  row.resize(header.cells.size());
  Tensor tensor{.name = std::move(row[header.name])};
  if (tensor.name.empty()) return Invalid("the name is missing");
  constexpr size_t kLongestSumLabel = 14;
  if (const std::string word = tensor.name.size() <= kLongestSumLabel ? Letters(tensor.name) : "";
      word == "total" || word == "totals" || word == "grandtotal") {
    return Invalid("'", tensor.name,
                   "' looks like a sum of the rows, not a tensor; remove or rename it");
  }
  FUSECOMM_ASSIGN_OR_RETURN(tensor.count, ParseShape(row[header.shape]));
  if (header.dtype && !row[*header.dtype].empty()) {
    FUSECOMM_ASSIGN_OR_RETURN(tensor.dtype, ParseDType(row[*header.dtype]));
  }
  return tensor;
}

class TableReader {
 public:
  explicit TableReader(std::string_view text) : rest_(text) {}

  size_t line() const { return line_; }

  absl::StatusOr<std::vector<Tensor>> Read() {
    FUSECOMM_ASSIGN_OR_RETURN(const Header header, FindHeader());
    std::vector<Tensor> tensors;
    std::vector<size_t> lines;
    tensors.reserve(std::min(LineEnds(rest_) + 1, kMaxTensors));
    lines.reserve(tensors.capacity());
    while (!rest_.empty()) {
      if (rest_.starts_with('#') || rest_.starts_with("```")) {
        TakeLine();
        continue;
      }
      FUSECOMM_ASSIGN_OR_RETURN(Row row, NextRow(header.separator));
      if (IsFiller(row, header)) continue;
      FUSECOMM_ASSIGN_OR_RETURN(Tensor tensor, TensorOf(std::move(row), header));
      lines.push_back(line_);
      if (tensors.size() == kMaxTensors) return Invalid("the limit is ", kMaxTensors, " tensors");
      tensors.push_back(std::move(tensor));
    }
    if (tensors.empty()) return Invalid("there are no tensors under the header");
    const auto repeat = FindRepeatedName(tensors);
    if (!repeat) return tensors;
    line_ = lines[repeat->second];
    return Invalid("the name '", tensors[repeat->first].name, "' is repeated from line ",
                   lines[repeat->first]);
  }

 private:
  std::string_view TakeLine() {
    const std::string_view line = rest_.substr(0, rest_.find('\n'));
    rest_.remove_prefix(std::min(line.size() + 1, rest_.size()));
    line_ = next_line_++;
    return line;
  }

  absl::StatusOr<Row> NextRow(char separator) {
    const std::string_view before = rest_;
    line_ = next_line_;
    absl::StatusOr<Row> row = TakeRow(rest_, separator);
    next_line_ += LineEnds(before.substr(0, before.size() - rest_.size()));
    return row;
  }

  absl::StatusOr<Header> FindHeader() {
    while (!rest_.empty() && line_ < kLastHeaderLine) {
      FUSECOMM_ASSIGN_OR_RETURN(std::optional<Header> header, AsHeader(TakeLine()));
      if (header) return *std::move(header);
    }
    line_ = 1;
    return Invalid("there is no header row with the columns name, shape and optionally dtype");
  }

  std::string_view rest_;
  size_t line_ = 0;
  size_t next_line_ = 1;
};

}  // namespace

absl::StatusOr<std::vector<Tensor>> ParseTensorTable(std::string_view bytes,
                                                     std::string_view file_name) {
  const absl::StatusOr<std::string> text = DecodeText(bytes);
  if (!text.ok()) return WithContext(file_name, text.status());
  TableReader reader(*text);
  absl::StatusOr<std::vector<Tensor>> tensors = reader.Read();
  if (!tensors.ok())
    return WithContext(absl::StrCat(file_name, ":", reader.line()), tensors.status());
  return tensors;
}

}  // namespace fusecomm::tools
