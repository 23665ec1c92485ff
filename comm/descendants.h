// The groups that were made from a communicator, directly or through others.
#pragma once

#include <memory>
#include <vector>

#include "comm/os/mutex.h"

namespace fusecomm {

class Communicator;

class Descendants {
 public:
  // Adds `group`, whose own list is `theirs`, here and to every ancestor.
  void Add(const std::shared_ptr<Communicator>& group, Descendants& theirs) {
    for (const std::shared_ptr<List>& list : lists_) {
      const MutexLock lock(list->mutex);
      std::erase_if(list->groups, [](const auto& each) { return each.expired(); });
      list->groups.push_back(group);
      theirs.lists_.push_back(list);
    }
  }

  std::vector<std::weak_ptr<Communicator>> All() const {
    List& own = *lists_.front();
    const MutexLock lock(own.mutex);
    return own.groups;
  }

 private:
  struct List {
    Mutex mutex;
    std::vector<std::weak_ptr<Communicator>> groups ABSL_GUARDED_BY(mutex);
  };

  // Its own, and then those of its ancestors, which it may outlive.
  std::vector<std::shared_ptr<List>> lists_ = {std::make_shared<List>()};
};

}  // namespace fusecomm
