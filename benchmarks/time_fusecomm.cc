// Times fusecomm through its shared library.
#include <array>
#include <stdexcept>

#include "benchmarks/harness.h"
#include "fusecomm.hpp"

namespace benchmarks {
namespace {

namespace cpp = fusecomm::cpp;

class Fusecomm final : public Library {
 public:
  int rank() const override { return fusecomm_comm_rank(comm_.get()); }
  int size() const override { return fusecomm_comm_size(comm_.get()); }

  std::byte* BucketMemory(size_t bytes) override {
    bucket_.reset();
    bucket_ = cpp::Allocate(comm_.get(), bytes);
    return static_cast<std::byte*>(bucket_.get());
  }

  std::function<void()> Prepare(const Case& timed, std::byte* in, std::byte* out) override {
    fusecomm_comm* const comm = comm_.get();
    const fusecomm_dtype dtype = timed.dtype == "float32"   ? FUSECOMM_FLOAT32
                                 : timed.dtype == "float16" ? FUSECOMM_FLOAT16
                                                            : FUSECOMM_BFLOAT16;
    const size_t element = timed.element_bytes();
    if (timed.name == "all_reduce") {
      return ForEachSize(timed, [=](size_t offset, size_t bytes) {
        cpp::Check(fusecomm_all_reduce(comm, in + offset, out + offset, bytes / element, dtype,
                                       FUSECOMM_SUM, nullptr, nullptr));
      });
    }
    if (timed.name == "queue") return Queued(timed, in);
    if (timed.name == "int8_sync") return Quantised(timed, in);

    const size_t count = timed.sizes[0] / element;
    const size_t part = count / size();
    const std::vector<size_t> parts(size(), part);
    const std::array<fusecomm_message, 2> ring = {
        {{1, (rank() + 1) % size(), 0, in, count, dtype},
         {0, (rank() + size() - 1) % size(), 0, out, count, dtype}}};
    const auto checked = [](const auto& call) { return [call] { cpp::Check(call()); }; };
    const std::string& name = timed.name;
    if (name == "reduce")
      return checked([=] {
        return fusecomm_reduce(comm, in, out, count, dtype, FUSECOMM_SUM, 0, nullptr, nullptr);
      });
    if (name == "broadcast")
      return checked(
          [=] { return fusecomm_broadcast(comm, in, in, count, dtype, 0, nullptr, nullptr); });
    if (name == "reduce_scatter")
      return checked([=] {
        return fusecomm_reduce_scatter(comm, in, out, part, dtype, FUSECOMM_SUM, nullptr, nullptr);
      });
    if (name == "reduce_scatterv")
      return checked([=] {
        return fusecomm_reduce_scatterv(comm, in, out, parts.data(), dtype, FUSECOMM_SUM, nullptr,
                                        nullptr);
      });
    if (name == "all_gather")
      return checked(
          [=] { return fusecomm_all_gather(comm, in, out, part, dtype, nullptr, nullptr); });
    if (name == "all_gatherv")
      return checked([=] {
        return fusecomm_all_gatherv(comm, in, out, parts.data(), dtype, nullptr, nullptr);
      });
    if (name == "gather")
      return checked(
          [=] { return fusecomm_gather(comm, in, out, part, dtype, 0, nullptr, nullptr); });
    if (name == "scatter")
      return checked(
          [=] { return fusecomm_scatter(comm, in, out, part, dtype, 0, nullptr, nullptr); });
    if (name == "gatherv")
      return checked([=] {
        return fusecomm_gatherv(comm, in, part, out, parts.data(), dtype, 0, nullptr, nullptr);
      });
    if (name == "scatterv")
      return checked([=] {
        return fusecomm_scatterv(comm, in, parts.data(), out, part, dtype, 0, nullptr, nullptr);
      });
    if (name == "alltoall")
      return checked(
          [=] { return fusecomm_alltoall(comm, in, out, part, dtype, nullptr, nullptr); });
    if (name == "alltoallv")
      return checked([=] {
        return fusecomm_alltoallv(comm, in, parts.data(), out, parts.data(), dtype, nullptr,
                                  nullptr);
      });
    if (name == "sendrecv")
      return checked(
          [=] { return fusecomm_send_recv(comm, ring.data(), ring.size(), nullptr, nullptr); });
    if (name == "send")
      return checked([=, rank = rank()]() -> fusecomm_status {
        if (rank > 1) return FUSECOMM_OK;
        return rank == 0 ? fusecomm_send(comm, in, count, dtype, 1, 0, nullptr, nullptr)
                         : fusecomm_recv(comm, out, count, dtype, 0, 0, nullptr, nullptr, nullptr);
      });
    if (name == "barrier") return checked([=] { return fusecomm_barrier(comm, nullptr, nullptr); });
    throw std::invalid_argument("unknown collective " + name);
  }

 private:
  // Submits an all-reduce of each size to the fusion queue, and waits for all their handles.
  std::function<void()> Queued(const Case& timed, std::byte* data) {
    if (queue_ == nullptr) queue_ = cpp::Create(fusecomm_queue_create, comm_.get(), nullptr);
    const auto submit = ForEachSize(timed, [this, data](size_t offset, size_t bytes) {
      requests_.push_back(cpp::Get(fusecomm_queue_all_reduce, queue_.get(), data + offset,
                                   data + offset, bytes / sizeof(float), FUSECOMM_FLOAT32,
                                   FUSECOMM_SUM, nullptr));
    });
    return [this, submit] {
      requests_.clear();
      submit();
      cpp::Check(fusecomm_wait_all(requests_.data(), requests_.size()));
    };
  }

  // A step of a sync whose gradients are bound to `data`, with a tensor of each size.
  std::function<void()> Quantised(const Case& timed, std::byte* data) {
    std::vector<fusecomm_tensor> tensors(timed.sizes.size());
    for (size_t i = 0; i < tensors.size(); ++i) tensors[i].count = timed.sizes[i] / sizeof(float);
    const fusecomm_sync_options options{
        .struct_size = sizeof(options), .bound = 1, .wire_dtype = FUSECOMM_INT8};
    sync_ =
        cpp::Create(fusecomm_sync_create, comm_.get(), tensors.data(), tensors.size(), &options);
    for (size_t i = 0; i < tensors.size(); data += timed.sizes[i++])
      cpp::Check(fusecomm_sync_bind(sync_.get(), i, data));
    return [this, count = tensors.size()] {
      for (size_t i = count; i-- > 0;) cpp::Check(fusecomm_sync_mark_ready(sync_.get(), i));
      cpp::Check(fusecomm_sync_finish(sync_.get()));
    };
  }

  cpp::Comm comm_ = cpp::Create(fusecomm_comm_create, nullptr);
  cpp::Allocation bucket_;
  cpp::Sync sync_;
  cpp::Handle<fusecomm_queue> queue_;
  std::vector<fusecomm_request*> requests_;
};

}  // namespace
}  // namespace benchmarks

int main(int argc, char** argv) {
  benchmarks::Fusecomm library;
  return RunCases(library, argc, argv);
}
