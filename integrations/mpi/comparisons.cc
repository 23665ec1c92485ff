#include "integrations/mpi/comparisons.h"

#include <algorithm>

namespace fusecomm::mpi {
namespace {

// Programs that mix signed with unsigned, or complex numbers with pairs, get the right bits.
Element KindOf(Element element) {
  switch (element.family) {
    case Family::kSigned:
    case Family::kUnsigned:
      return element.bytes > 1 ? Element{Family::kSigned, element.bytes} : Element();
    case Family::kFloat:
      return element;
    case Family::kComplex:
      return {Family::kFloat, static_cast<uint8_t>(element.bytes / 2)};
    default:
      return {};
  }
}

class ElementComparison final : public Operation {
 public:
  ElementComparison(Element own, const Signature& signature, int ranks)
      : own_(own), all_(ranks), signature_(signature) {}

  fusecomm_status Start(fusecomm_comm* comm, fusecomm_request** request) override {
    const fusecomm_call_options options{.struct_size = sizeof(options),
                                        .label = "the datatypes of the last call"};
    return fusecomm_all_gather(comm, &own_, all_.data(), sizeof(own_), FUSECOMM_UINT8, &options,
                               request);
  }

  void Verify(Communicator& comm) override {
    const auto is_number = [](Element element) { return KindOf(element) != Element(); };
    auto usual = std::ranges::find_if(all_, is_number);
    if (usual == all_.end()) return;
    auto odd = std::ranges::find_if(all_, [&](Element element) {
      return is_number(element) && KindOf(element) != KindOf(*usual);
    });
    if (odd == all_.end()) return;
    if (std::ranges::count(all_, *odd) > std::ranges::count(all_, *usual)) std::swap(odd, usual);
    const auto claim = [this](auto holder) {
      return "rank " + std::to_string(holder - all_.begin()) + " has " + Name(*holder);
    };
    comm.Fail(FUSECOMM_MISMATCH, std::string("ranks disagree on the datatype of ") +
                                     Describe(signature_).c_str() + ": " + claim(odd) + "; " +
                                     claim(usual));
  }

 private:
  Element own_;
  std::vector<Element> all_;
  Signature signature_;
};

}  // namespace

std::shared_ptr<Operation> CompareElements(const Call& call, const Signature& signature,
                                           int ranks) {
  return std::make_shared<ElementComparison>(LayoutOf(call.MainBuffer().type).element, signature,
                                             ranks);
}

std::shared_ptr<PairwiseCounts::Comparison> PairwiseCounts::Compare(const Call& last,
                                                                    const Signature& signature) {
  std::vector<Pair> pairs = std::exchange(pairs_, std::vector<Pair>(pairs_.size()));
  const uint64_t largest = std::max(last.send.LargestPartBytes(), last.recv.LargestPartBytes());
  for (Pair& pair : pairs) pair.largest_part = largest;
  return std::make_shared<Comparison>(std::move(pairs), signature, std::exchange(calls_, 0));
}

fusecomm_status PairwiseCounts::Comparison::Start(fusecomm_comm* comm, fusecomm_request** request) {
  Label label;
  label << "the counts of " << Describe(signature_).c_str();
  const fusecomm_call_options options{.struct_size = sizeof(options), .label = label.c_str()};
  return fusecomm_alltoall(comm, own_.data(), theirs_.data(), sizeof(Pair), FUSECOMM_UINT8,
                           &options, request);
}

void PairwiseCounts::Comparison::Verify(Communicator& comm) {
  const auto compare = [&](int sender, uint64_t sent, int receiver, uint64_t expected) {
    if (sent == expected) return;
    const std::string calls =
        calls_ == 1 && HasPairwiseCounts(signature_.collective)
            ? Describe(signature_).c_str()
            : "their last calls of MPI_Alltoallv, MPI_Gatherv or MPI_Scatterv";
    comm.Fail(FUSECOMM_MISMATCH, "ranks disagree on a count of " + calls + ": rank " +
                                     std::to_string(sender) + " sends " + std::to_string(sent) +
                                     " bytes to rank " + std::to_string(receiver) +
                                     ", which expects " + std::to_string(expected));
  };
  for (int peer = 0; peer < comm.size(); ++peer) {
    compare(comm.rank(), own_[peer].sent, peer, theirs_[peer].expected);
    compare(peer, theirs_[peer].sent, comm.rank(), own_[peer].expected);
  }
}

uint64_t PairwiseCounts::Comparison::largest_part() const {
  return std::ranges::max(theirs_, {}, &Pair::largest_part).largest_part;
}

}  // namespace fusecomm::mpi
