// Which ranks share a host.
#pragma once

#include <algorithm>
#include <map>
#include <span>
#include <string>
#include <vector>

namespace fusecomm {

// Hosts are in the order of their first ranks, and a host's ranks in ascending order.
class Topology {
 public:
  // Ranks with equal names share a host.
  explicit Topology(std::span<const std::string> host_names) {
    std::map<std::string_view, int> numbers;
    for (const std::string& name : host_names) {
      const auto [entry, is_new] = numbers.emplace(name, host_count());
      if (is_new) {
        hosts_.emplace_back();
        leaders_.push_back(size());
      }
      std::vector<int>& ranks = hosts_[entry->second];
      ranks.push_back(size());
      positions_.push_back({entry->second, static_cast<int>(ranks.size()) - 1});
    }
    fewest_ = static_cast<int>(std::ranges::min(hosts_, {}, &std::vector<int>::size).size());
    most_ = static_cast<int>(std::ranges::max(hosts_, {}, &std::vector<int>::size).size());
  }

  int size() const { return static_cast<int>(positions_.size()); }
  int host_count() const { return static_cast<int>(hosts_.size()); }
  int fewest_on_a_host() const { return fewest_; }
  int most_on_a_host() const { return most_; }
  // Every rank is alone on its host.
  bool flat() const { return most_ == 1; }

  int HostOf(int rank) const { return positions_[rank].host; }
  int LocalRankOf(int rank) const { return positions_[rank].local_rank; }
  const std::vector<int>& RanksOn(int host) const { return hosts_[host]; }
  // Each host's first rank.
  const std::vector<int>& leaders() const { return leaders_; }

  // The rank on `host` that carries `rank`'s data between hosts. On its own host, that is itself.
  int CarrierOn(int host, int rank) const {
    return hosts_[host][LocalRankOf(rank) % hosts_[host].size()];
  }

 private:
  struct Position {
    int host;
    int local_rank;
  };

  std::vector<Position> positions_;
  std::vector<std::vector<int>> hosts_;
  std::vector<int> leaders_;
  int fewest_ = 0;
  int most_ = 0;
};

}  // namespace fusecomm
