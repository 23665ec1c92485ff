// Recvs that wait for a message, or messages that wait for a recv.
#pragma once

#include <algorithm>
#include <deque>
#include <map>
#include <optional>

#include "comm/backend/operation.h"

namespace fusecomm {

// `kAnySource` on either side matches every peer, and the oldest match wins.
template <typename Item>
class MatchList {
 public:
  void Add(uint64_t tag, int peer, Item item) {
    recent_.emplace_back(Key{tag, peer, added_++}, std::move(item));
  }

  // Only for a list whose entries all name their peer.
  bool Has(uint64_t tag, int peer) {
    if (indexed_.empty() && !recent_.empty() && Matches(recent_.front().first, tag, peer))
      return true;
    Index();
    const auto first = indexed_.lower_bound({tag, peer, 0});
    return first != indexed_.end() && Matches(first->first, tag, peer);
  }

  std::optional<Item> Take(uint64_t tag, int peer) {
    // Usually things match in the order of their coming, and are never indexed.
    if (indexed_.empty() && !recent_.empty() && Matches(recent_.front().first, tag, peer)) {
      Item item = std::move(recent_.front().second);
      recent_.pop_front();
      return item;
    }
    Index();
    auto oldest = indexed_.end();
    for (auto first = indexed_.lower_bound({tag, kAnySource, 0});
         first != indexed_.end() && first->first.tag == tag;) {
      const Key key = first->first;
      if (Matches(key, tag, peer) && (oldest == indexed_.end() || key.age < oldest->first.age))
        oldest = first;
      if (peer != kAnySource && key.peer >= peer) break;
      first = indexed_.lower_bound({tag, peer == kAnySource ? key.peer + 1 : peer, 0});
    }
    if (oldest == indexed_.end()) return std::nullopt;
    return std::move(indexed_.extract(oldest).mapped());
  }

  // `item` must have been added with this tag and peer.
  void Remove(uint64_t tag, int peer, const Item& item) {
    Index();
    indexed_.erase(std::find_if(indexed_.lower_bound({tag, peer, 0}), indexed_.end(),
                                [&item](const auto& entry) { return entry.second == item; }));
  }

 private:
  struct Key {
    uint64_t tag;
    int peer;
    uint64_t age;

    auto operator<=>(const Key&) const = default;
  };

  void Index() {
    for (; !recent_.empty(); recent_.pop_front()) indexed_.insert(std::move(recent_.front()));
  }
  static bool Matches(const Key& key, uint64_t tag, int peer) {
    return key.tag == tag && (key.peer == peer || key.peer == kAnySource || peer == kAnySource);
  }

  std::deque<std::pair<Key, Item>> recent_;
  std::map<Key, Item> indexed_;  // All older than the recent ones.
  uint64_t added_ = 0;
};

}  // namespace fusecomm
