#include "comm/backend/shm/direct_reads.h"

namespace fusecomm::shm {

void DirectReads::NoteOffer(int sender, uint32_t id, const Origin& origin, size_t bytes) {
  senders_[sender].messages[id] = {origin, bytes};
}

bool DirectReads::Begin(int sender, uint32_t id, std::byte* target, bool is_exchange) {
  Sender& from = senders_[sender];
  Message& message = from.messages.at(id);
  // In an exchange, a rank that attaches holds up its own message, which its timing does not show.
  if (!is_exchange) message.begun = Now();
  const bool direct =
      arena_.Reach(message.origin.place) != nullptr ||
      (from.may_attach && !is_exchange && from.attaching.PicksAlternative(message.bytes));
  if (direct) reading_.push_back({sender, id, target});
  return direct;
}

void DirectReads::NoteLanded(int sender, uint32_t id) {
  Sender& from = senders_[sender];
  const Message message = from.messages.extract(id).mapped();
  if (message.begun)
    from.attaching.Note(message.bytes, /*alternative=*/false, message.bytes,
                        Now() - *message.begun);
}

std::optional<DirectReads::Outcome> DirectReads::Progress() {
  constexpr size_t kBytesATurn = kMiB;
  Read& read = reading_.front();
  Sender& from = senders_[read.sender];
  const Message message = from.messages.at(read.id);
  const std::span piece(read.target + read.done, std::min(kBytesATurn, message.bytes - read.done));
  // Asked each time, since this rank may free its own part meanwhile, which unmaps them all.
  const std::byte* const mapped = arena_.Reach(message.origin.place);
  if (mapped != nullptr) {
    writer_.Copy(piece.data(), mapped + read.done, piece.size(), message.bytes);
  } else if (from.may_attach) {
    from.may_attach =
        segment_.StateOf(read.sender).memory.Read(message.origin.address + read.done, piece);
  }
  read.done += piece.size();
  const bool has_read = (mapped != nullptr || from.may_attach) && local_peers_.ReadsAreSound();
  if (has_read && read.done < message.bytes) return std::nullopt;

  const Outcome outcome{read.sender, read.id, has_read};
  if (has_read) from.messages.erase(read.id);
  if (has_read && mapped == nullptr && message.begun)
    from.attaching.Note(message.bytes, /*alternative=*/true, message.bytes, Now() - *message.begun);
  reading_.pop_front();
  return outcome;
}

}  // namespace fusecomm::shm
