// sync.h.
#include "python/src/handles.h"

namespace fusecomm::python {
namespace {

using Tensors = std::vector<std::tuple<std::string, size_t, DType>>;

Sync Own(nb::object comm, fusecomm_sync* sync) {
  return {std::move(comm), decltype(Sync::handle)(sync)};
}

void Create(Sync* self, const Comm& comm, const Tensors& tensors, const Integer& bucket_bytes,
            const Integer& first_bucket_bytes, bool sum, bool sum_micro_batches, DType wire_dtype,
            bool no_error_feedback, bool accumulate_in_float32, bool find_non_finite,
            const Integer& sharding, bool whole_tensors, bool parameters_only, Stream stream) {
  std::vector<fusecomm_tensor> listed;
  for (const auto& [name, count, dtype] : tensors)
    listed.push_back({name.c_str(), count, static_cast<fusecomm_dtype>(dtype)});
  const auto flag = [](bool is_set) { return is_set ? 1 : 0; };
  fusecomm_sync_options options{
      .struct_size = sizeof(options),
      .bucket_bytes = bucket_bytes.As<size_t>("bucket_size"),
      .first_bucket_bytes = first_bucket_bytes.As<size_t>("first_bucket_size"),
      .sum = flag(sum),
      .accumulate_in_float32 = flag(accumulate_in_float32),
      .wire_dtype = static_cast<fusecomm_dtype>(wire_dtype),
      .sharding = sharding.As<int>("sharding"),
      .whole_tensors = flag(whole_tensors),
      .parameters_only = flag(parameters_only),
      .find_non_finite = flag(find_non_finite),
      .no_error_feedback = flag(no_error_feedback),
      .sum_micro_batches = flag(sum_micro_batches)};
  Locate(options, stream);
  new (self) Sync(Own(nb::find(comm), Get<fusecomm_sync*>(fusecomm_sync_create, comm.get(),
                                                          listed.data(), listed.size(), &options)));
}

// A method that passes its arguments on as they are.
template <auto kFunction, typename... Arguments>
void Forward(const Sync& sync, Arguments... arguments) {
  Call(kFunction, sync.handle.get(), arguments...);
}

template <auto kFunction>
Address View(const Sync& sync, size_t tensor) {
  return AddressOf(Get<void*>(kFunction, sync.handle.get(), tensor));
}

template <auto kFunction>
std::optional<Request> RequestOf(const Sync& sync, size_t bucket) {
  return Request::IfAny(Get<fusecomm_request*>(kFunction, sync.handle.get(), bucket));
}

template <auto kFunction>
void Residuals(const Sync& sync, size_t tensor, Address of_partial, Address of_sum) {
  Call(kFunction, sync.handle.get(), tensor, static_cast<float*>(PointerOf(of_partial)),
       static_cast<float*>(PointerOf(of_sum)));
}

const fusecomm_plan* PlanOf(const Sync& sync) { return fusecomm_sync_plan(sync.handle.get()); }

// The numbers of the tensors that no rank has produced, and of those that any has marked stale.
std::pair<std::vector<size_t>, std::vector<size_t>> Unused(const Sync& sync) {
  size_t count = 0;
  for (size_t bucket = 0; bucket < fusecomm_plan_bucket_count(PlanOf(sync)); ++bucket)
    count += cpp::Get(fusecomm_plan_bucket, PlanOf(sync), bucket).tensor_count;
  std::vector<uint8_t> usage(count);
  Call(fusecomm_sync_unused, sync.handle.get(), usage.data());
  std::pair<std::vector<size_t>, std::vector<size_t>> found;
  for (size_t tensor = 0; tensor < count; ++tensor) {
    if (usage[tensor] == FUSECOMM_GRADIENT_UNUSED) found.first.push_back(tensor);
    if (usage[tensor] == FUSECOMM_GRADIENT_STALE) found.second.push_back(tensor);
  }
  return found;
}

std::optional<std::tuple<int, size_t, nb::str>> NonFinite(const Sync& sync) {
  const auto last = Get<fusecomm_non_finite>(fusecomm_sync_non_finite, sync.handle.get());
  if (last.found == 0) return std::nullopt;
  return std::tuple(last.rank, last.tensor, TextOf(last.message));
}

}  // namespace

void BindSync(nb::module_& module) {
  constexpr nb::arg kTensor("tensor");
  nb::class_<Sync>(module, "Sync")
      .def("__init__", Create, "comm"_a, "tensors"_a, nb::kw_only(), "bucket_bytes"_a,
           "first_bucket_bytes"_a = 0, "sum"_a = false, "sum_micro_batches"_a = false,
           "wire_dtype"_a = DType{FUSECOMM_FLOAT32}, "no_error_feedback"_a = false,
           "accumulate_in_float32"_a = false, "find_non_finite"_a = false, "sharding"_a = 0,
           "whole_tensors"_a = false, "parameters_only"_a = false, "stream"_a = nb::none())
      .def_prop_ro("buckets",
                   [](const Sync& self) { return fusecomm_plan_bucket_count(PlanOf(self)); })
      .def_prop_ro("collectives",
                   [](const Sync& self) { return fusecomm_sync_collectives(self.handle.get()); })
      .def(
          "bucket_of",
          [](const Sync& self, size_t tensor) {
            size_t bucket = 0;
            Check(fusecomm_plan_locate(PlanOf(self), tensor, &bucket, nullptr));
            return bucket;
          },
          kTensor)
      .def("view", View<fusecomm_sync_view>, kTensor)
      .def("parameter_view", View<fusecomm_sync_parameter_view>, kTensor)
      .def("mark_ready", Forward<fusecomm_sync_mark_ready, size_t>, kTensor)
      .def("mark_stale", Forward<fusecomm_sync_mark_stale, size_t>, kTensor)
      .def(
          "add",
          [](const Sync& self, size_t tensor, Address gradient) {
            Forward<fusecomm_sync_add>(self, tensor, PointerOf(gradient));
          },
          kTensor, "gradient"_a)
      .def(
          "set_stream",
          [](const Sync& self, Address stream) {
            Forward<fusecomm_sync_set_stream>(self, PointerOf(stream));
          },
          "stream"_a)
      .def("set_micro_batches", Forward<fusecomm_sync_set_micro_batches, int>, "count"_a)
      .def("set_token_count", Forward<fusecomm_sync_set_token_count, double>, "tokens"_a)
      .def("flush", Forward<fusecomm_sync_flush>)
      .def("finish", Forward<fusecomm_sync_finish>)
      .def("cancel", Forward<fusecomm_sync_cancel>)
      .def("gather_parameters", Forward<fusecomm_sync_gather_parameters>)
      .def("bucket_request", RequestOf<fusecomm_sync_bucket_request>, "bucket"_a)
      .def("parameter_request", RequestOf<fusecomm_sync_parameter_request>, "bucket"_a)
      .def("unused", Unused, "The tensors that no rank has produced, and those that are stale.")
      .def("non_finite", NonFinite, "The rank, the tensor and the message.")
      .def("norm",
           [](const Sync& self) {
             double norm = 0;
             Forward<fusecomm_sync_norm>(self, &norm, nullptr);
             return norm;
           })
      .def(
          "shard",
          [](const Sync& self, size_t tensor) {
            const auto shard = Get<fusecomm_shard>(fusecomm_sync_shard, self.handle.get(), tensor);
            return std::tuple(shard.start, shard.count, AddressOf(shard.parameter),
                              AddressOf(shard.gradient));
          },
          kTensor, "Its start and count, and the addresses of its parameter and its gradient.")
      .def("get_residuals", Residuals<fusecomm_sync_get_residuals>, kTensor, "of_partial"_a,
           "of_sum"_a)
      .def("set_residuals", Residuals<fusecomm_sync_set_residuals>, kTensor, "of_partial"_a,
           "of_sum"_a)
      .def(
          "rebuild",
          [](const Sync& self, bool tune) {
            return Own(self.comm,
                       Get<fusecomm_sync*>(fusecomm_sync_rebuild, self.handle.get(),
                                           tune ? FUSECOMM_REBUILD_TUNE : FUSECOMM_REBUILD_ORDER));
          },
          "tune"_a)
      .def(
          "move",
          [](const Sync& self, const Comm& comm) {
            return Own(nb::find(comm),
                       Get<fusecomm_sync*>(fusecomm_sync_move, self.handle.get(), comm.get()));
          },
          "comm"_a);
  module.def(
      "accumulate",
      [](Address gradient, Address sum, size_t count, DType dtype, bool is_first,
         std::optional<int> gpu, Stream stream) {
        Call(fusecomm_accumulate, PointerOf(gradient), static_cast<float*>(PointerOf(sum)), count,
             static_cast<fusecomm_dtype>(dtype), is_first ? 1 : 0, GpuOption(gpu),
             PointerOf(stream.value_or(0)));
      },
      "gradient"_a, "sum"_a, "count"_a, "dtype"_a, "is_first"_a, "gpu"_a.none(), "stream"_a.none());
}

}  // namespace fusecomm::python
