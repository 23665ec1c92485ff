// Going on after a death: recovery.h and snapshot.h.
#include "python/src/handles.h"

namespace fusecomm::python {
namespace {

struct Listener {
  Handle<fusecomm_listener, fusecomm_listener_destroy> handle;
};

struct Snapshots {
  Handle<fusecomm_snapshots, fusecomm_snapshots_destroy> handle;
};

fusecomm_join_options TermsOf(const char* plan) {
  return {.struct_size = sizeof(fusecomm_join_options), .plan = plan, .replace = 1};
}

void BindSnapshots(nb::module_& module) {
  nb::class_<Snapshots>(module, "Snapshots")
      .def("__init__",
           [](Snapshots* self) {
             new (self) Snapshots{
                 decltype(self->handle)(Get<fusecomm_snapshots*>(fusecomm_snapshots_create))};
           })
      .def(
          "add",
          [](Snapshots& self, size_t index, Address data, size_t bytes) {
            Call(fusecomm_snapshots_add, self.handle.get(), index, PointerOf(data), bytes);
          },
          "index"_a, "data"_a, "size"_a)
      .def(
          "commit",
          [](Snapshots& self, const Comm& comm) {
            Call(fusecomm_snapshots_commit, self.handle.get(), comm.get());
          },
          "comm"_a)
      .def(
          "recover",
          [](Snapshots& self, const Comm& comm) {
            Call(fusecomm_snapshots_recover, self.handle.get(), comm.get());
          },
          "comm"_a)
      .def(
          "info",
          [](const Snapshots& self, const Comm& comm) {
            const auto info =
                Get<fusecomm_commit_info>(fusecomm_snapshots_info, self.handle.get(), comm.get());
            return std::tuple(info.ranks, info.former_rank, info.bytes_held);
          },
          "comm"_a, "The last commit's ranks, the caller's rank then, and the bytes that it holds.")
      .def(
          "block_count",
          [](const Snapshots& self, int rank) {
            return fusecomm_snapshots_block_count(self.handle.get(), rank);
          },
          "rank"_a)
      .def(
          "block",
          [](const Snapshots& self, int rank, size_t index) {
            const auto info =
                Get<fusecomm_block_info>(fusecomm_snapshots_block, self.handle.get(), rank, index);
            return std::pair(info.bytes, info.fingerprint);
          },
          "rank"_a, "index"_a, "Its size and its fingerprint.")
      .def(
          "read",
          [](const Snapshots& self, const Comm& comm,
             const std::vector<std::tuple<int, size_t, Address>>& wishes) {
            std::vector<fusecomm_block_read> reads;
            reads.reserve(wishes.size());
            for (const auto& [rank, index, into] : wishes)
              reads.push_back({.rank = rank, .index = index, .into = PointerOf(into)});
            Call(fusecomm_snapshots_read, self.handle.get(), comm.get(), reads.data(),
                 reads.size());
          },
          "comm"_a, "wishes"_a, "Each has a rank, an index and an address.");
}

}  // namespace

void BindRecovery(nb::module_& module, nb::class_<Comm>& comm) {
  BindSnapshots(module);
  module.def("give_up", [] { Call(fusecomm_give_up); });
  nb::class_<Listener>(module, "Listener")
      .def(
          "__init__",
          [](Listener* self, const char* plan) {
            const fusecomm_join_options terms = TermsOf(plan);
            new (self) Listener{
                decltype(self->handle)(Get<fusecomm_listener*>(fusecomm_listener_create, &terms))};
          },
          "plan"_a)
      .def("has_joiner", [](Listener& self) {
        return WithoutGil(fusecomm_listener_has_joiner, self.handle.get()) != 0;
      });
  comm.def_static(
          "join",
          [](const char* plan, double timeout, Address log, Ordinal gpu) {
            const fusecomm_join_options terms = TermsOf(plan);
            const fusecomm_comm_options options = OptionsOf(timeout, log, gpu);
            return Comm(Get<fusecomm_comm*>(fusecomm_comm_join, &terms, &options));
          },
          "plan"_a, "timeout"_a, "log"_a, "gpu"_a.none())
      .def(
          "abort_with_groups",
          [](const Comm& self, const char* reason) {
            Call(fusecomm_comm_abort_with_groups, self.get(), reason);
          },
          "reason"_a)
      .def("original_ranks",
           [](const Comm& self) {
             std::vector<int> originals(std::max(fusecomm_comm_size(self.get()), 0));
             for (int rank = 0; rank < std::ssize(originals); ++rank)
               originals[rank] = fusecomm_comm_original_rank(self.get(), rank);
             return originals;
           })
      .def(
          "shrink",
          [](const Comm& self, double wait, double timeout) {
            const fusecomm_comm_options options{.struct_size = sizeof(options),
                                                .timeout_seconds = timeout};
            return Comm(Get<fusecomm_comm*>(fusecomm_comm_shrink, self.get(), wait, &options));
          },
          "wait_seconds"_a, "timeout"_a = 0.0)
      .def(
          "grow",
          [](const Comm& self, const Listener* listener, double wait) {
            return Comm::IfAny(
                Get<fusecomm_comm*>(fusecomm_comm_grow, self.get(),
                                    listener != nullptr ? listener->handle.get() : nullptr, wait));
          },
          "listener"_a.none(), "wait_seconds"_a);
}

}  // namespace fusecomm::python
