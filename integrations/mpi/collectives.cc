#include "integrations/mpi/collectives.h"

#include <utility>

#include "integrations/mpi/requests.h"
#include "integrations/mpi/twins.h"

namespace fusecomm::mpi {
namespace {

using enum Collective;

Buffer Even(void* base, int64_t count, Handle type, int parts = 1) {
  return {base, pmpi.Clean(type), count, parts};
}

template <typename N>
Buffer Uneven(void* base, const N* counts, const N* displacements, Handle type, int parts) {
  return {base,  pmpi.Clean(type), counts != nullptr ? 0 : -1,
          parts, Numbers(counts),  Numbers(displacements)};
}

template <typename Describe, typename InMpi>
[[gnu::noinline]] int RunOnTwin(Twin& twin, const Describe& describe, const InMpi& in_mpi) {
  return twin.Run(describe(twin), std::cref(in_mpi));
}

// `describe` makes a Call for the twin, if the communicator has one. With everything inlined, the
// Call of the first attempt is never written to memory.
template <typename Describe, typename... Parameters, typename... Arguments>
int Run(Handle comm, const Describe& describe, int (*function)(Parameters...),
        Arguments... arguments) {
  const auto in_mpi = [=] { return function(arguments..., comm); };
  Twin* const twin = TwinOf(pmpi.Clean(comm));
  if (twin == nullptr) return in_mpi();
  if (int code = 0; twin->TryRepeat(describe(*twin), in_mpi, code)) return code;
  return RunOnTwin(*twin, Describe(describe), decltype(in_mpi)(in_mpi));
}

Call Reducing(Collective collective, void* in, void* out, int64_t count, Handle type, Handle op) {
  const bool is_in_place = pmpi.IsInPlace(in);
  return {collective,
          OpOf(pmpi.Clean(op)),
          0,
          Even(is_in_place ? out : in, count, type),
          Even(out, count, type),
          is_in_place};
}

// A call in which each rank gives `own`, and some ranks get `all`.
Call Gathering(Collective collective, const Twin& twin, const Buffer& own, const Buffer& all,
               int root, bool gets_all) {
  if (!gets_all) return {collective, Op::kNone, root, own, {}};
  const bool is_in_place = pmpi.IsInPlace(own.base);
  return {collective, Op::kNone, root, is_in_place ? all.Part(twin.rank()) : own, all, is_in_place};
}

Call Scattering(Collective collective, const Twin& twin, const Buffer& all, const Buffer& own,
                int root) {
  Call call = Gathering(collective, twin, own, all, root, twin.rank() == root);
  std::swap(call.send, call.recv);
  return call;
}

[[gnu::flatten]] int Barrier(Handle comm) {
  return Run(comm, [](const Twin&) { return Call{kBarrier}; }, pmpi.Barrier);
}

// `N` is the type of the counts.
template <typename N>
struct Collectives {
  static const WithCounts<N>& mpi() { return pmpi.For<N>(); }

  [[gnu::flatten]] static int Allreduce(void* in, void* out, N count, Handle type, Handle op,
                                        Handle comm) {
    const auto describe = [=](const Twin&) {
      return Reducing(kAllreduce, in, out, count, type, op);
    };
    return Run(comm, describe, mpi().Allreduce, in, out, count, type, op);
  }

  static int Iallreduce(void* in, void* out, N count, Handle type, Handle op, Handle comm,
                        void* request) {
    const auto in_mpi = [&](void* its) {
      return mpi().Iallreduce(in, out, count, type, op, comm, its);
    };
    Twin* const twin = TwinOf(pmpi.Clean(comm));
    if (twin == nullptr || request == nullptr) return in_mpi(request);
    return StartAllReduce(*twin, Reducing(kIallreduce, in, out, count, type, op), std::cref(in_mpi),
                          request);
  }

  [[gnu::flatten]] static int Reduce(void* in, void* out, N count, Handle type, Handle op, int root,
                                     Handle comm) {
    const auto describe = [=](const Twin& twin) {
      Call call = Reducing(kReduce, in, out, count, type, op);
      call.root = root;
      if (twin.rank() != root) call.recv.parts = 0;
      return call;
    };
    return Run(comm, describe, mpi().Reduce, in, out, count, type, op, root);
  }

  // In place, the result goes to the start of the buffer, and not to this rank's part of it.
  [[gnu::flatten]] static int Reduce_scatter_block(void* in, void* out, N count, Handle type,
                                                   Handle op, Handle comm) {
    const auto describe = [=](const Twin& twin) {
      Call call = Reducing(kReduceScatterBlock, in, out, count, type, op);
      call.send.parts = twin.size();
      call.is_in_place &= twin.rank() == 0;
      return call;
    };
    return Run(comm, describe, mpi().Reduce_scatter_block, in, out, count, type, op);
  }

  [[gnu::flatten]] static int Reduce_scatter(void* in, void* out, const N* counts, Handle type,
                                             Handle op, Handle comm) {
    const auto describe = [=](const Twin& twin) {
      Call call = Reducing(kReduceScatter, in, out, 0, type, op);
      call.send = Uneven<N>(call.send.base, counts, nullptr, type, twin.size());
      call.recv.count = call.send.CountOf(twin.rank());
      call.is_in_place &= twin.rank() == 0;
      return call;
    };
    return Run(comm, describe, mpi().Reduce_scatter, in, out, counts, type, op);
  }

  [[gnu::flatten]] static int Bcast(void* data, N count, Handle type, int root, Handle comm) {
    const auto describe = [=](const Twin& twin) {
      const bool is_root = twin.rank() == root;
      return Call{kBcast,
                  Op::kNone,
                  root,
                  Even(data, count, type, is_root ? 1 : 0),
                  Even(data, count, type),
                  is_root};
    };
    return Run(comm, describe, mpi().Bcast, data, count, type, root);
  }

  [[gnu::flatten]] static int Allgather(void* in, N in_count, Handle in_type, void* out,
                                        N out_count, Handle out_type, Handle comm) {
    const auto describe = [=](const Twin& twin) {
      return Gathering(kAllgather, twin, Even(in, in_count, in_type),
                       Even(out, out_count, out_type, twin.size()), 0, true);
    };
    return Run(comm, describe, mpi().Allgather, in, in_count, in_type, out, out_count, out_type);
  }

  [[gnu::flatten]] static int Allgatherv(void* in, N in_count, Handle in_type, void* out,
                                         const N* counts, const N* starts, Handle out_type,
                                         Handle comm) {
    const auto describe = [=](const Twin& twin) {
      return Gathering(kAllgatherv, twin, Even(in, in_count, in_type),
                       Uneven(out, counts, starts, out_type, twin.size()), 0, true);
    };
    return Run(comm, describe, mpi().Allgatherv, in, in_count, in_type, out, counts, starts,
               out_type);
  }

  [[gnu::flatten]] static int Gather(void* in, N in_count, Handle in_type, void* out, N out_count,
                                     Handle out_type, int root, Handle comm) {
    const auto describe = [=](const Twin& twin) {
      return Gathering(kGather, twin, Even(in, in_count, in_type),
                       Even(out, out_count, out_type, twin.size()), root, twin.rank() == root);
    };
    return Run(comm, describe, mpi().Gather, in, in_count, in_type, out, out_count, out_type, root);
  }

  [[gnu::flatten]] static int Gatherv(void* in, N in_count, Handle in_type, void* out,
                                      const N* counts, const N* starts, Handle out_type, int root,
                                      Handle comm) {
    const auto describe = [=](const Twin& twin) {
      return Gathering(kGatherv, twin, Even(in, in_count, in_type),
                       Uneven(out, counts, starts, out_type, twin.size()), root,
                       twin.rank() == root);
    };
    return Run(comm, describe, mpi().Gatherv, in, in_count, in_type, out, counts, starts, out_type,
               root);
  }

  [[gnu::flatten]] static int Scatter(void* in, N in_count, Handle in_type, void* out, N out_count,
                                      Handle out_type, int root, Handle comm) {
    const auto describe = [=](const Twin& twin) {
      return Scattering(kScatter, twin, Even(in, in_count, in_type, twin.size()),
                        Even(out, out_count, out_type), root);
    };
    return Run(comm, describe, mpi().Scatter, in, in_count, in_type, out, out_count, out_type,
               root);
  }

  [[gnu::flatten]] static int Scatterv(void* in, const N* counts, const N* starts, Handle in_type,
                                       void* out, N out_count, Handle out_type, int root,
                                       Handle comm) {
    const auto describe = [=](const Twin& twin) {
      return Scattering(kScatterv, twin, Uneven(in, counts, starts, in_type, twin.size()),
                        Even(out, out_count, out_type), root);
    };
    return Run(comm, describe, mpi().Scatterv, in, counts, starts, in_type, out, out_count,
               out_type, root);
  }

  [[gnu::flatten]] static int Alltoall(void* in, N in_count, Handle in_type, void* out, N out_count,
                                       Handle out_type, Handle comm) {
    const auto describe = [=](const Twin& twin) {
      const Buffer recv = Even(out, out_count, out_type, twin.size());
      return Call{kAlltoall, Op::kNone, 0,
                  pmpi.IsInPlace(in) ? recv : Even(in, in_count, in_type, twin.size()), recv};
    };
    return Run(comm, describe, mpi().Alltoall, in, in_count, in_type, out, out_count, out_type);
  }

  [[gnu::flatten]] static int Alltoallv(void* in, const N* in_counts, const N* in_starts,
                                        Handle in_type, void* out, const N* out_counts,
                                        const N* out_starts, Handle out_type, Handle comm) {
    const auto describe = [=](const Twin& twin) {
      const Buffer recv = Uneven(out, out_counts, out_starts, out_type, twin.size());
      return Call{
          kAlltoallv, Op::kNone, 0,
          pmpi.IsInPlace(in) ? recv : Uneven(in, in_counts, in_starts, in_type, twin.size()), recv};
    };
    return Run(comm, describe, mpi().Alltoallv, in, in_counts, in_starts, in_type, out, out_counts,
               out_starts, out_type);
  }
};

// A function that takes `kArguments` words, of which the last is the address of a new communicator.
template <typename Name, size_t kArguments, typename = std::make_index_sequence<kArguments - 1>>
struct Constructor;

template <typename Name, size_t kArguments, size_t... kIndices>
struct Constructor<Name, kArguments, std::index_sequence<kIndices...>> {
  template <size_t>
  using Word = uintptr_t;

  static int Construct(Word<kIndices>... arguments, void* comm) {
    const int code = reinterpret_cast<decltype(&Construct)>(in_mpi)(arguments..., comm);
    if (code == 0) MakeTwin(pmpi.HandleAt(comm, 0));
    return code;
  }

  static inline void* in_mpi = nullptr;
};

}  // namespace

void InterceptCollectives(fusecomm_mpi_redirect redirect) {
  const auto intercept = [redirect](const char* name, auto* function) {
    if (pmpi.Function(name) != nullptr) redirect(name, reinterpret_cast<void*>(function));
  };
  intercept("Barrier", Barrier);
#define FUSECOMM_INTERCEPT(name, ...)       \
  intercept(#name, Collectives<int>::name); \
  intercept(#name "_c", Collectives<int64_t>::name);
  FUSECOMM_MPI_COLLECTIVES(FUSECOMM_INTERCEPT)
#define FUSECOMM_INTERCEPT_CONSTRUCTOR(name, arguments)        \
  struct name;                                                 \
  Constructor<name, arguments>::in_mpi = pmpi.Function(#name); \
  intercept(#name, Constructor<name, arguments>::Construct);
  FUSECOMM_MPI_CONSTRUCTORS(FUSECOMM_INTERCEPT_CONSTRUCTOR)
}

}  // namespace fusecomm::mpi
