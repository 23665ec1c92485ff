#include "tools/commands/bench_file.h"

#include <filesystem>
#include <fstream>
#include <nlohmann/json.hpp>

namespace fusecomm::tools {
namespace {

Json TimingJson(const BenchTiming& timing) {
  const auto percentile = [&](double Percentiles::* field) {
    return timing.percentiles ? Json(*timing.percentiles.*field) : Json();
  };
  return {{"time_us", timing.time_us},
          {"algbw_gbs", timing.algbw_gbs},
          {"busbw_gbs", timing.busbw_gbs},
          {"wrong", timing.wrong ? Json(*timing.wrong) : Json()},
          {"min_us", percentile(&Percentiles::least)},
          {"median_us", percentile(&Percentiles::median)},
          {"p99_us", percentile(&Percentiles::p99)},
          {"max_us", percentile(&Percentiles::most)}};
}

bool Has(const Json& object, const char* key) {
  return object.contains(key) && !object[key].is_null();
}

absl::StatusOr<std::string> Text(const Json& object, const char* key) {
  if (Has(object, key) && object[key].is_string()) return object[key].get<std::string>();
  return Invalid("\"", key, "\" is missing, or is not a string");
}

absl::StatusOr<double> Number(const Json& object, const char* key) {
  constexpr double kMost = 1e18;
  if (Has(object, key) && object[key].is_number() && object[key] >= 0 && object[key] <= kMost)
    return object[key].get<double>();
  return Invalid("\"", key, "\" is missing, or is not a number from 0 to ", kMost);
}

absl::StatusOr<SavedRun::Timing> ParseTiming(const Json& object) {
  SavedRun::Timing timing{};
  FUSECOMM_ASSIGN_OR_RETURN(timing.time_us, Number(object, "time_us"));
  FUSECOMM_ASSIGN_OR_RETURN(timing.busbw_gbs, Number(object, "busbw_gbs"));
  if (Has(object, "p99_us")) {
    FUSECOMM_ASSIGN_OR_RETURN(timing.p99_us, Number(object, "p99_us"));
  }
  return timing;
}

absl::Status AddRow(const Json& object, SavedRun& run) {
  SavedRun::Row& row = run.rows.emplace_back();
  FUSECOMM_ASSIGN_OR_RETURN(const double bytes, Number(object, "bytes"));
  row.bytes = static_cast<size_t>(bytes);
  FUSECOMM_ASSIGN_OR_RETURN(row.variant, Text(object, "type"));
  FUSECOMM_ASSIGN_OR_RETURN(const std::string op, Text(object, "redop"));
  if (op != "none") absl::StrAppend(&row.variant, ", ", op);
  if (Has(object, "root") && object["root"] != -1) {
    FUSECOMM_ASSIGN_OR_RETURN(const double root, Number(object, "root"));
    absl::StrAppend(&row.variant, ", root ", root);
  }
  FUSECOMM_ASSIGN_OR_RETURN(row.out_of_place, ParseTiming(object));
  if (Has(object, "in_place")) {
    FUSECOMM_ASSIGN_OR_RETURN(row.in_place, ParseTiming(object["in_place"]));
  }
  if (Has(object, "wrong")) {
    FUSECOMM_ASSIGN_OR_RETURN(const double wrong, Number(object, "wrong"));
    run.has_wrong_results |= wrong > 0;
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string> Describe(const Json& report) {
  FUSECOMM_ASSIGN_OR_RETURN(const double ranks, Number(report, "ranks"));
  FUSECOMM_ASSIGN_OR_RETURN(const double hosts, Number(report, "hosts"));
  FUSECOMM_ASSIGN_OR_RETURN(const std::string backend, Text(report, "backend"));
  std::string text = absl::StrCat(ranks, ranks == 1 ? " rank on " : " ranks on ", hosts,
                                  hosts == 1 ? " host" : " hosts", " over ", backend);
  if (!Has(report, "memory")) return text;
  FUSECOMM_ASSIGN_OR_RETURN(const std::string memory, Text(report, "memory"));
  FUSECOMM_ASSIGN_OR_RETURN(const double in, Number(report, "in_offset"));
  FUSECOMM_ASSIGN_OR_RETURN(const double out, Number(report, "out_offset"));
  const bool is_cpu_time = Has(report, "cpu_time") && report["cpu_time"] == true;
  return absl::StrCat(text, ", ", memory, " memory at offsets ", in, " and ", out,
                      is_cpu_time ? ", without the wait for calls in flight" : "");
}

absl::Status Parse(const Json& report, SavedRun& run) {
  if (Has(report, "format")) {
    FUSECOMM_ASSIGN_OR_RETURN(const double format, Number(report, "format"));
    if (format != 1 && format != kBenchFormat)
      return Invalid("it has format ", format, ", but this version reads 1 and ", kBenchFormat);
  }
  if (!Has(report, "rows") || !report["rows"].is_array() || report["rows"].empty())
    return Invalid("it has no \"rows\", so it is not a run that fusecomm bench -J has saved");
  FUSECOMM_ASSIGN_OR_RETURN(run.test, Text(report, "collective"));
  if (const std::string_view usual = UsualName(run.test); !usual.empty()) run.test = usual;
  FUSECOMM_ASSIGN_OR_RETURN(run.description, Describe(report));
  if (Has(report, "label")) {
    FUSECOMM_ASSIGN_OR_RETURN(const std::string label, Text(report, "label"));
    if (!label.empty()) run.name = label;
  }
  for (const Json& row : report["rows"]) {
    const std::string place = absl::StrCat("row ", run.rows.size() + 1);
    FUSECOMM_RETURN_IF_ERROR(WithContext(place, AddRow(row, run)));
  }
  return absl::OkStatus();
}

}  // namespace

Json BenchRowJson(const BenchRow& row) {
  Json entry = {{"bytes", row.bytes},
                {"count", row.test_case.count},
                {"type", row.type},
                {"redop", row.redop},
                {"root", row.root}};
  entry.update(TimingJson(row.out_of_place));
  entry["in_place"] = row.in_place ? TimingJson(*row.in_place) : Json();
  if (row.out_of_place.wrong) entry["wrong"] = row.wrong();
  if (row.overlap) {
    entry["overlap"] = {{"call_us", row.overlap->call_us},
                        {"compute_us", row.overlap->compute_us},
                        {"both_us", row.overlap->both_us},
                        {"hidden", row.overlap->hidden_share()}};
  }
  return entry;
}

absl::StatusOr<SavedRun> ParseSavedRun(const Json& report, const std::string& file) {
  SavedRun run{.name = file};
  FUSECOMM_RETURN_IF_ERROR(WithContext(file, Parse(report, run)));
  return run;
}

absl::StatusOr<SavedRun> ReadSavedRun(const std::string& file) {
  std::ifstream stream(file);
  if (!stream) return Invalid(ErrnoError("read " + file).message());
  if (std::filesystem::is_directory(file)) return Invalid(file, " is a folder, not a saved run");
  try {
    return ParseSavedRun(Json::parse(stream), file);
  } catch (const Json::exception& error) {
    const std::string_view message = error.what();  // It begins with the exception's number.
    return Invalid(file, " is not JSON in UTF-8, as fusecomm bench -J saves it:",
                   message.substr(message.find(']') + 1));
  }
}

}  // namespace fusecomm::tools
