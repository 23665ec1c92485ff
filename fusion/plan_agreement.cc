#include "fusion/plan_agreement.h"

#include <algorithm>
#include <map>
#include <vector>

#include "comm/backend/control_collectives.h"
#include "comm/core/wire.h"

namespace fusecomm {
namespace {

// Causes before their effects: the tensors, then the settings, and last where each tensor lies.
std::string Itemise(const Plan& plan, std::span<const NamedSetting> settings) {
  WireWriter items;
  const std::vector<Tensor>& tensors = plan.tensors();
  for (size_t i = 0; i < tensors.size(); ++i) {
    items.Text(absl::StrCat("tensor ", i))
        .Text(absl::StrCat("'", tensors[i].name, "' (", tensors[i].count, " x ",
                           Name(tensors[i].dtype), ")"));
  }
  items.Text(absl::StrCat("tensor ", tensors.size())).Text("no such tensor");
  for (const NamedSetting& setting : settings) items.Text(setting.name).Text(setting.value);
  for (size_t i = 0; i < tensors.size(); ++i) {
    const Placement& placement = plan.PlacementOf(i);
    items.Text(absl::StrCat("the place of tensor '", tensors[i].name, "'"))
        .Text(absl::StrCat("bucket ", placement.bucket, ", element ", placement.offset));
  }
  return items.bytes();
}

absl::Status FirstDifference(int odd_rank, std::string_view odd, int usual_rank,
                             std::string_view usual) {
  WireReader odd_items(odd);
  WireReader usual_items(usual);
  while (!odd_items.done()) {
    const std::string_view subject = odd_items.Text();
    usual_items.Text();
    const std::string_view odd_value = odd_items.Text();
    const std::string_view usual_value = usual_items.Text();
    if (odd_value != usual_value) {
      return Mismatch("ranks disagree on the plan, first on ", subject, ": rank ", odd_rank,
                      " has ", odd_value, "; rank ", usual_rank, " has ", usual_value);
    }
  }
  return Mismatch("rank ", odd_rank, " and rank ", usual_rank, " disagree on the plan");
}

}  // namespace

absl::Status AgreeOnPlan(Communicator& comm, const Plan& plan,
                         std::span<const NamedSetting> settings) {
  uint64_t fingerprint = plan.Fingerprint();
  for (const NamedSetting& setting : settings) fingerprint = MixHash(fingerprint, setting.value);
  std::vector<uint64_t> all(comm.size());
  FUSECOMM_RETURN_IF_ERROR(comm.Run(Call{.collective = Collective::kAllGather,
                                         .dtype = DType::kUint64,
                                         .in = &fingerprint,
                                         .out = all.data(),
                                         .count = 1,
                                         .label = "fusecomm: plan"}));
  std::map<uint64_t, int> holders;
  for (const uint64_t each : all) ++holders[each];
  if (holders.size() == 1) return absl::OkStatus();

  // The majority is probably right.
  const auto usual =
      std::ranges::max_element(all, {}, [&](uint64_t each) { return holders[each]; });
  const auto odd = std::ranges::find_if(all, [&](uint64_t each) { return each != *usual; });
  const int usual_rank = static_cast<int>(usual - all.begin());
  const int odd_rank = static_cast<int>(odd - all.begin());
  const std::string own = Itemise(plan, settings);
  FUSECOMM_ASSIGN_OR_RETURN(const std::string odd_items, BroadcastText(comm, own, odd_rank));
  FUSECOMM_ASSIGN_OR_RETURN(const std::string usual_items, BroadcastText(comm, own, usual_rank));
  return FirstDifference(odd_rank, odd_items, usual_rank, usual_items);
}

}  // namespace fusecomm
