#include "snapshot/snapshots.h"

#include <algorithm>

#include "comm/backend/control_collectives.h"
#include "comm/core/text.h"
#include "comm/core/wire.h"
#include "comm/memory/host/copy.h"

namespace fusecomm {
namespace {

constexpr uint64_t kBlockTag = kFirstReservedTag | 0x736e6170;

absl::StatusOr<std::vector<BlockList>> GatherBlocks(Communicator& comm, const BlockList& own) {
  FUSECOMM_ASSIGN_OR_RETURN(const std::vector<std::string> all,
                            GatherText(comm, EncodeBlocks(own)));
  std::vector<BlockList> lists;
  std::ranges::transform(all, std::back_inserter(lists), DecodeBlocks);
  return lists;
}

absl::StatusOr<std::vector<BlockList>> GatherHeld(Communicator& comm,
                                                  const Snapshots::Commit& commit) {
  BlockList own;
  for (const auto& [block, data] : commit.held) own.push_back(block);
  return GatherBlocks(comm, own);
}

absl::Status CheckNoneLost(const Snapshots::Commit& commit, const Holders& holders) {
  std::vector<int> lost;
  for (size_t rank = 0; rank < commit.blocks.size(); ++rank) {
    if (!std::ranges::all_of(commit.blocks[rank],
                             [&](const BlockId& each) { return holders.contains(each); }))
      lost.push_back(static_cast<int>(rank));
  }
  if (lost.empty()) return absl::OkStatus();
  return Error(absl::StatusCode::kDataLoss, "the state of ", NameRanks(lost),
               " was lost together with all its copies; restart from a checkpoint");
}

absl::Status Exchange(Communicator& comm, std::span<const Message> messages) {
  return messages.empty() ? absl::OkStatus() : comm.Run(messages);
}

}  // namespace

int Snapshots::Commit::FormerRank(const Communicator& comm, int rank) const {
  const auto found = std::ranges::equal_range(originals, comm.numbering.originals[rank]);
  return found.empty() ? -1 : static_cast<int>(found.begin() - originals.begin());
}

size_t Snapshots::bytes_held() const {
  size_t bytes = 0;
  for (const auto& [block, data] : last_.held) bytes += block.bytes;
  for (const auto& [size, data] : unused_) bytes += size;
  return bytes;
}

absl::StatusOr<BlockId> Snapshots::Find(int rank, size_t index) const {
  if (rank < 0 || rank >= std::ssize(last_.blocks))
    return Invalid("the last commit has ", last_.blocks.size(), " ranks, and no rank ", rank);
  if (index >= last_.blocks[rank].size())
    return Invalid("rank ", rank, " has committed ", last_.blocks[rank].size(),
                   " blocks, and no block ", index);
  return last_.blocks[rank][index];
}

std::shared_ptr<std::byte[]> Snapshots::Allocate(size_t bytes) {
  if (auto reused = unused_.extract(bytes)) return std::move(reused.mapped());
  return std::make_unique_for_overwrite<std::byte[]>(bytes);
}

void Snapshots::Begin() {
  next_ = {};
  added_.clear();
}

absl::Status Snapshots::Add(size_t index, std::span<const std::byte> data) {
  if (next_.number != 0) return Invalid("the last commit has failed; recover first");
  if (index == 0) Begin();
  if (index != added_.size())
    return Invalid("the index is ", index, "; the next block is ", added_.size());
  FUSECOMM_ASSIGN_OR_RETURN(const Fingerprint fingerprint, FingerprintOf(data));
  const BlockId block{fingerprint, data.size()};
  if (const auto unchanged = last_.held.find(block); unchanged != last_.held.end()) {
    next_.held.insert(*unchanged);
  } else if (!next_.held.contains(block)) {
    std::shared_ptr<std::byte[]> copy = Allocate(data.size());
    // Around the cache, which the next step needs and this copy does not.
    kernels::CopyWith(kernels::Stores::kStreamed, copy.get(), data.data(), data.size());
    next_.held.emplace(block, std::move(copy));
  }
  added_.push_back(block);
  return absl::OkStatus();
}

absl::Status Snapshots::Spread(Communicator& comm, std::span<const BlockList> held,
                               Commit& commit) {
  std::vector<BlockList> wanted(comm.size());
  for (int rank = 0; rank < comm.size(); ++rank) {
    if (const int former = commit.FormerRank(comm, rank); former >= 0)
      wanted[rank] = commit.blocks[former];
  }
  std::vector<Message> messages;
  decltype(commit.held) arriving;
  for (const auto& [block, from, to] : PlaceCopies(held, wanted, comm.topology())) {
    if (from == comm.rank())
      messages.push_back(Message::Send(commit.held.at(block).get(), block.bytes, to, kBlockTag));
    if (to != comm.rank()) continue;
    arriving[block] = Allocate(block.bytes);
    messages.push_back(Message::Recv(arriving[block].get(), block.bytes, from, kBlockTag));
  }
  FUSECOMM_RETURN_IF_ERROR(Exchange(comm, messages));
  commit.held.merge(arriving);
  return absl::OkStatus();
}

void Snapshots::PromoteNext() {
  unused_.clear();
  for (const auto& [block, data] : last_.held) {
    if (data.use_count() == 1) unused_.emplace(block.bytes, data);
  }
  last_ = std::move(next_);
  Begin();
}

// A rank that has passed the barrier knows that all have their part, so in Recover() they can
// follow.
absl::Status Snapshots::Finish(Communicator& comm) {
  FUSECOMM_RETURN_IF_ERROR(
      comm.Run(Call{.label = absl::StrCat("fusecomm: commit ", last_.number + 1)}));
  FUSECOMM_ASSIGN_OR_RETURN(next_.blocks, GatherBlocks(comm, added_));
  next_.originals = comm.numbering.originals;
  FUSECOMM_RETURN_IF_ERROR(Spread(comm, next_.blocks, next_));
  next_.number = last_.number + 1;
  FUSECOMM_RETURN_IF_ERROR(comm.Run(Call{.label = "fusecomm: committed"}));
  PromoteNext();
  return absl::OkStatus();
}

absl::Status Snapshots::Recover(Communicator& comm) {
  FUSECOMM_ASSIGN_OR_RETURN(const std::vector<std::string> all,
                            GatherText(comm, WireWriter().Number(last_.number).bytes()));
  const auto number_in = [](const std::string& text) { return WireReader(text).Number(); };
  const auto latest = std::ranges::max_element(all, {}, number_in);
  const uint64_t number = number_in(*latest);
  if (number != last_.number && number == next_.number) PromoteNext();
  Begin();
  if (number == 0) return absl::OkStatus();

  WireWriter own;
  for (size_t rank = 0; rank < last_.blocks.size(); ++rank)
    own.Number(last_.originals[rank]).Text(EncodeBlocks(last_.blocks[rank]));
  FUSECOMM_ASSIGN_OR_RETURN(
      const std::string table,
      BroadcastText(comm, own.bytes(), static_cast<int>(latest - all.begin())));
  if (number != last_.number) {
    last_ = {number};
    for (WireReader reader(table); !reader.done();) {
      last_.originals.push_back(static_cast<int>(reader.Number()));
      last_.blocks.push_back(DecodeBlocks(reader.Text()));
    }
  }
  FUSECOMM_ASSIGN_OR_RETURN(const std::vector<BlockList> held, GatherHeld(comm, last_));
  FUSECOMM_RETURN_IF_ERROR(CheckNoneLost(last_, HoldersOf(held)));
  return Spread(comm, held, last_);
}

absl::Status Snapshots::Read(Communicator& comm, std::span<const Wish> wishes) const {
  std::vector<BlockId> blocks;
  for (const Wish& wish : wishes) {
    FUSECOMM_ASSIGN_OR_RETURN(blocks.emplace_back(), Find(wish.rank, wish.index));
    if (wish.into == nullptr && blocks.back().bytes > 0) return Invalid("a block's `into` is null");
  }
  BlockList lacking;
  std::vector<void*> places;
  for (size_t i = 0; i < wishes.size(); ++i) {
    if (const auto here = last_.held.find(blocks[i]); here != last_.held.end()) {
      kernels::Copy(static_cast<std::byte*>(wishes[i].into), here->second.get(), blocks[i].bytes);
    } else {
      lacking.push_back(blocks[i]);
      places.push_back(wishes[i].into);
    }
  }
  FUSECOMM_ASSIGN_OR_RETURN(const std::vector<BlockList> wanted, GatherBlocks(comm, lacking));
  if (std::ranges::all_of(wanted, &BlockList::empty)) return absl::OkStatus();
  FUSECOMM_ASSIGN_OR_RETURN(const std::vector<BlockList> held, GatherHeld(comm, last_));
  const Holders holders = HoldersOf(held);
  FUSECOMM_RETURN_IF_ERROR(CheckNoneLost(last_, holders));
  std::vector<Message> messages;
  for (int rank = 0; rank < comm.size(); ++rank) {
    for (size_t i = 0; i < wanted[rank].size(); ++i) {
      const BlockId& block = wanted[rank][i];
      const auto sources = holders.find(block);
      if (sources == holders.end()) return Mismatch("rank ", rank, " reads from another commit");
      const int from = sources->second[rank % sources->second.size()];
      if (from == comm.rank())
        messages.push_back(Message::Send(last_.held.at(block).get(), block.bytes, rank, kBlockTag));
      if (rank == comm.rank())
        messages.push_back(Message::Recv(places[i], block.bytes, from, kBlockTag));
    }
  }
  return Exchange(comm, messages);
}

}  // namespace fusecomm
