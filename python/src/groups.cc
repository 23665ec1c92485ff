// Making and ending communicators: comm.h and grid.h.
#include "python/src/handles.h"

namespace fusecomm::python {
namespace {

enum class Sharp : fusecomm_sharp {};

// Over an object like torch.distributed.Store. Exceptions wait here, since none may cross the C
// ABI.
struct StoreBridge {
  template <typename Body>
  static int64_t Guarded(void* context, Body body) {
    auto& bridge = *static_cast<StoreBridge*>(context);
    const nb::gil_scoped_acquire gil;
    try {
      if (PyErr_CheckSignals() != 0) throw nb::python_error();
      return body(bridge.store);
    } catch (const std::exception&) {
      bridge.failure = std::current_exception();
      return FUSECOMM_STORE_FAILED;
    }
  }

  static int Set(void* context, const char* key, const void* value, size_t bytes) {
    return static_cast<int>(Guarded(context, [&](nb::handle store) {
      store.attr("set")(key, nb::bytes(value, bytes));
      return 0;
    }));
  }

  static int64_t Get(void* context, const char* key, void* value, size_t capacity) {
    return Guarded(context, [&](nb::handle store) -> int64_t {
      if (!nb::cast<bool>(store.attr("check")(std::vector<std::string>{key})))
        return FUSECOMM_STORE_MISSING;
      const auto found = nb::cast<nb::bytes>(store.attr("get")(key));
      if (found.size() <= capacity)
        std::copy_n(found.c_str(), found.size(), static_cast<char*>(value));
      return std::ssize(found);
    });
  }

  nb::handle store;
  std::exception_ptr failure;
};

Comm Create(double timeout, Address log, nb::handle store, int rank, int size, Ordinal gpu,
            Sharp sharp, bool reproducible, const std::string& rendezvous) {
  StoreBridge bridge{store};
  const fusecomm_store callbacks{sizeof(callbacks), &bridge, StoreBridge::Set, StoreBridge::Get};
  fusecomm_comm_options options = OptionsOf(timeout, log, gpu);
  options.store = store.is_none() ? nullptr : &callbacks;
  options.rank = rank;
  options.world_size = size;
  options.rendezvous = rendezvous.empty() ? nullptr : rendezvous.c_str();
  options.sharp = static_cast<fusecomm_sharp>(sharp);
  options.reproducible = reproducible ? 1 : 0;
  fusecomm_comm* comm = nullptr;
  const fusecomm_status status = WithoutGil(fusecomm_comm_create, &options, &comm);
  // The death of the rank that served the store says more than the store's own error.
  if (status != FUSECOMM_OK && status != FUSECOMM_PEER_LOST && bridge.failure)
    std::rethrow_exception(bridge.failure);
  Check(status);
  return Comm(comm);
}

std::optional<Comm> Split(const Comm& parent, const Integer& colour, const Integer& key,
                          Ordinal gpu, Sharp sharp) {
  const fusecomm_comm_options options{.struct_size = sizeof(options),
                                      .gpu = GpuOption(gpu),
                                      .sharp = static_cast<fusecomm_sharp>(sharp)};
  return Comm::IfAny(Get<fusecomm_comm*>(fusecomm_comm_split, parent.get(),
                                         colour.As<int>("colour"), key.As<int>("key"), &options));
}

// The groups keep the grid alive, and that keeps the world.
std::tuple<Comm, Comm, Comm> CreateGrid(const Comm& world, const Integer& tp, const Integer& pp,
                                        const char* order) {
  const fusecomm_grid_options options{.struct_size = sizeof(options),
                                      .tp = tp.As<int>("tp"),
                                      .pp = pp.As<int>("pp"),
                                      .order = order,
                                      .sharp = FUSECOMM_SHARP_OFF};
  auto* const grid = Get<fusecomm_grid*>(fusecomm_grid_create, world.get(), &options);
  const nb::capsule destroyer(grid, [](void* ending) noexcept {
    WithoutGil(fusecomm_grid_destroy, static_cast<fusecomm_grid*>(ending));
  });
  const nb::tuple owner = nb::make_tuple(nb::find(world), destroyer);
  const auto along = [&](fusecomm_axis axis) {
    return Comm(fusecomm_grid_comm(grid, axis), owner);
  };
  return {along(FUSECOMM_AXIS_TP), along(FUSECOMM_AXIS_DP), along(FUSECOMM_AXIS_PP)};
}

}  // namespace

void BindGroups(nb::module_& module, nb::class_<Comm>& comm) {
  nb::enum_<Sharp>(module, "Sharp", nb::is_arithmetic())
      .value("DEFAULT", Sharp{FUSECOMM_SHARP_DEFAULT})
      .value("OFF", Sharp{FUSECOMM_SHARP_OFF})
      .value("AUTO", Sharp{FUSECOMM_SHARP_AUTO})
      .value("REQUIRE", Sharp{FUSECOMM_SHARP_REQUIRE})
      .value("DATA_PARALLEL", Sharp{FUSECOMM_SHARP_DATA_PARALLEL});
  comm.def_static("create", Create, "timeout"_a, "log"_a, "store"_a = nb::none(), "rank"_a = 0,
                  "size"_a = 0, "gpu"_a = nb::none(), "sharp"_a = Sharp{}, "reproducible"_a = false,
                  "rendezvous"_a = "", "`log` is a file descriptor.")
      .def_static(
          "borrow",
          [](nb::handle capsule, nb::object owner) {
            return Comm(
                static_cast<fusecomm_comm*>(nb::cast<nb::capsule>(capsule).data(kCommCapsule)),
                std::move(owner));
          },
          "capsule"_a, "owner"_a)
      .def(
          "release",
          [](Comm& self) -> nb::object { return nb::capsule(self.Release(), kCommCapsule); },
          "A capsule, whose receiver must destroy it.")
      .def(
          "close", [](Comm& self, double patience) { Check(self.Close(patience)); }, "patience"_a)
      .def(
          "abort",
          [](const Comm& self, const char* reason) {
            WithoutGil(fusecomm_comm_abort, self.get(), reason);
          },
          "reason"_a)
      .def_prop_ro("rank", [](const Comm& self) { return fusecomm_comm_rank(self.get()); })
      .def_prop_ro("size", [](const Comm& self) { return fusecomm_comm_size(self.get()); })
      .def("split", Split, "colour"_a, "key"_a, "gpu"_a = nb::none(), "sharp"_a = Sharp{})
      .def(
          "create_group",
          [](const Comm& self, const std::vector<int>& ranks, double timeout, Ordinal gpu,
             Sharp sharp, bool reproducible) {
            const fusecomm_comm_options options{.struct_size = sizeof(options),
                                                .timeout_seconds = timeout,
                                                .gpu = GpuOption(gpu),
                                                .sharp = static_cast<fusecomm_sharp>(sharp),
                                                .reproducible = reproducible ? 1 : 0};
            return Comm(Get<fusecomm_comm*>(fusecomm_comm_create_group, self.get(), ranks.data(),
                                            ranks.size(), &options));
          },
          "ranks"_a, "timeout"_a = 0.0, "gpu"_a = nb::none(), "sharp"_a = Sharp{},
          "reproducible"_a = false)
      .def("create_grid", CreateGrid, "tp"_a, "pp"_a, "order"_a, "The tp, dp and pp groups.");
}

}  // namespace fusecomm::python
