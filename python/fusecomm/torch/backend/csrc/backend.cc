#include "backend.h"

#include <ATen/ops/empty.h>

#include <torch/csrc/distributed/c10d/Store.hpp>

#include "excuses.h"

namespace fusecomm::pytorch {
namespace {

using c10d::OpType;
using Handle = Backend::Handle;

template <typename Item>
Item& Only(std::vector<Item>& items) {
  TORCH_CHECK(items.size() == 1, "fusecomm: a rank passes one tensor or list, not ", items.size(),
              "; start a process for each device");
  return items[0];
}

void CheckPaired(const Tensors& outputs, const Tensors& inputs) {
  TORCH_CHECK(!inputs.empty() && outputs.size() == inputs.size(), "fusecomm: there are ",
              inputs.size(), " inputs and ", outputs.size(), " outputs");
}

Tensors OneForEachRank(const Tensors& parts, const at::Tensor& like, int ranks) {
  TORCH_CHECK(CountsOf(parts) == Counts(ranks, like.numel()), "fusecomm: the root's list needs ",
              ranks, " tensors of ", like.numel(), " elements");
  return parts;
}

// As Gloo names them.
const char* TitleOf(OpType type) {
  static const std::map<OpType, const char*> kTitles = {
      {OpType::ALLREDUCE, "all_reduce"},
      {OpType::ALLREDUCE_COALESCED, "all_reduce"},
      {OpType::REDUCE, "reduce"},
      {OpType::BROADCAST, "broadcast"},
      {OpType::ALLGATHER, "all_gather"},
      {OpType::_ALLGATHER_BASE, "all_gather"},
      {OpType::ALLGATHER_COALESCED, "all_gather"},
      {OpType::REDUCE_SCATTER, "reduce_scatter"},
      {OpType::_REDUCE_SCATTER_BASE, "reduce_scatter"},
      {OpType::GATHER, "gather"},
      {OpType::SCATTER, "scatter"},
      {OpType::ALLTOALL, "all_to_all"},
      {OpType::ALLTOALL_BASE, "all_to_all"},
      {OpType::SEND, "send"},
      {OpType::RECV, "recv"},
      {OpType::RECVANYSOURCE, "recvAnySource"},
      {OpType::BARRIER, "barrier"}};
  return kTitles.contains(type) ? kTitles.at(type) : "coalesced";
}

std::atomic<double> fixed_patience = NAN;

double Patience() {
  if (!std::isnan(fixed_patience)) return fixed_patience;
  const pybind11::gil_scoped_acquire gil;
  const pybind11::error_scope kept;
  try {
    return pybind11::module_::import("fusecomm._closing").attr("patience")().cast<double>();
  } catch (const pybind11::error_already_set&) {
    return 1;  // It has been interrupted.
  }
}

// PyTorch has no way to renumber a group, and scripts hold on to theirs.
struct GroupNumbers : c10d::ProcessGroup {
  static constexpr auto kRank = &GroupNumbers::rank_;
  static constexpr auto kSize = &GroupNumbers::size_;
};

// Splits are rows; none means equal ones.
Counts SplitCounts(const at::Tensor& tensor, std::vector<int64_t> splits, int ranks) {
  const int64_t rows = tensor.size(0);
  TORCH_CHECK(!splits.empty() || rows % ranks == 0, "fusecomm: ", rows,
              " rows do not divide equally among ", ranks, " ranks");
  if (splits.empty()) splits.assign(ranks, rows / ranks);
  TORCH_CHECK(c10::sum_integers(splits) == rows && std::ranges::min(splits) >= 0,
              "fusecomm: the splits ", at::IntArrayRef(splits), " do not add up to ", rows,
              " rows");
  Counts counts(splits.begin(), splits.end());
  for (size_t& count : counts) count *= c10::multiply_integers(tensor.sizes().slice(1));
  return counts;
}

}  // namespace

Backend::Backend(std::string name, fusecomm_comm* comm, int rank, int size,
                 std::chrono::milliseconds timeout, bool reproducible, bool has_gpu)
    : c10d::Backend(rank, size),
      comm_(comm),
      // A split copies them, and must ask for SHARP itself.
      options_(
          c10::make_intrusive<GroupOptions>(FUSECOMM_SHARP_OFF, reproducible, std::move(name))),
      has_gpu_(has_gpu) {
  options_->timeout = timeout;
}

Backend::~Backend() { Close(); }

fusecomm_comm* Backend::Comm() const {
  TORCH_CHECK(comm_ != nullptr, "fusecomm: the process group has been destroyed");
  return comm_;
}

void Backend::Reconnect(c10d::ProcessGroup& group, fusecomm_comm* comm) {
  Close();
  comm_ = comm;
  pool_ = std::make_shared<Pool>();
  const_cast<int&>(rank_) = const_cast<int&>(group.*GroupNumbers::kRank) = fusecomm_comm_rank(comm);
  const_cast<int&>(size_) = const_cast<int&>(group.*GroupNumbers::kSize) = fusecomm_comm_size(comm);
  if (eager_device_) eagerConnectSingleDevice(*eager_device_);
}

void Backend::eagerConnectSingleDevice(at::Device device) {
  if (device.is_cpu() || !has_gpu_) return;
  const WithoutGil without_gil;
  Check(fusecomm_comm_open_gpu(Comm(), device.index()));
  eager_device_ = device;
}

c10::intrusive_ptr<c10d::Backend> Backend::split(const c10::intrusive_ptr<c10d::Store>& store,
                                                 const std::vector<int>& ranks,
                                                 const c10::intrusive_ptr<Options>& options) {
  if (std::ranges::find(ranks, rank_) == ranks.end()) return nullptr;
  // PyTorch asks once for each type of device.
  if (auto made = last_split_.second.lock(); made != nullptr && last_split_.first == store)
    return made;
  const WithoutGil without_gil;
  const auto* ours = dynamic_cast<const GroupOptions*>(options.get());
  if (ours == nullptr) ours = static_cast<const GroupOptions*>(options_.get());
  const fusecomm_comm_options given{
      .struct_size = sizeof(given),
      .timeout_seconds = std::chrono::duration<double>(options->timeout).count(),
      .gpu = eager_device_ ? FUSECOMM_GPU(eager_device_->index()) : 0,
      .sharp = ours->sharp,
      .reproducible = ours->reproducible ? 1 : 0};
  fusecomm_comm* group = nullptr;
  Check(fusecomm_comm_create_group(Comm(), ranks.data(), ranks.size(), &given, &group));
  const auto made = c10::make_intrusive<Backend>(getBackendName(), group, fusecomm_comm_rank(group),
                                                 fusecomm_comm_size(group), options->timeout,
                                                 ours->reproducible, has_gpu_);
  if (eager_device_) made->eagerConnectSingleDevice(*eager_device_);
  last_split_ = {store, c10::weak_intrusive_ptr<c10d::Backend>(made)};
  return made;
}

c10::intrusive_ptr<c10d::Backend> Backend::shrink(const std::vector<int64_t>& excluded,
                                                  int /*flags*/,
                                                  const c10::intrusive_ptr<Options>& options) {
  const WithoutGil without_gil;
  const std::vector<int> ranks(excluded.begin(), excluded.end());
  const std::chrono::milliseconds timeout =
      options != nullptr ? options->timeout : options_->timeout;
  const fusecomm_comm_options given{
      .struct_size = sizeof(given),
      .timeout_seconds = std::chrono::duration<double>(timeout).count()};
  fusecomm_comm* shrunk = nullptr;
  Check(fusecomm_comm_exclude(Comm(), ranks.data(), ranks.size(), 0, &given, &shrunk));
  const auto made = c10::make_intrusive<Backend>(
      getBackendName(), shrunk, fusecomm_comm_rank(shrunk), fusecomm_comm_size(shrunk), timeout,
      static_cast<const GroupOptions&>(*options_).reproducible, has_gpu_);
  TORCH_CHECK(made->getSize() == size_ - std::ssize(ranks), "fusecomm: only ", made->getSize(),
              " ranks are left, so more are lost than those that were to be excluded");
  if (eager_device_) made->eagerConnectSingleDevice(*eager_device_);
  return made;
}

fusecomm_comm* Backend::PairWith(int peer) {
  if (pairs_.contains(peer)) return pairs_[peer];
  const std::array members = {std::min(rank_, peer), std::max(rank_, peer)};
  fusecomm_comm* pair = nullptr;
  Check(fusecomm_comm_create_group(Comm(), members.data(), members.size(), nullptr, &pair));
  const std::scoped_lock lock(abort_mutex_);
  return pairs_[peer] = pair;
}

void Backend::abort() {
  const std::scoped_lock lock(abort_mutex_);
  constexpr const char* kReason = "the process group was aborted";
  if (comm_ != nullptr) fusecomm_comm_abort(comm_, kReason);
  for (const auto& [peer, pair] : pairs_) fusecomm_comm_abort(pair, kReason);
}

void Backend::FixPatience(double seconds) { fixed_patience = seconds; }

// Gloo drops pending work without a word, so in its place the failure is only logged.
void Backend::shutdown() {
  const fusecomm_status status = Close();
  if (options_->backend == "fusecomm") Check(status);
}

fusecomm_status Backend::Close() {
  if (comm_ == nullptr) return FUSECOMM_OK;
  const double patience = Patience();
  const WithoutGil without_gil;
  fusecomm_comm* comm = nullptr;
  std::map<int, fusecomm_comm*> pairs;
  {
    const std::scoped_lock lock(mutex_, abort_mutex_);
    comm = std::exchange(comm_, nullptr);
    pairs.swap(pairs_);
  }
  fusecomm_status status = FUSECOMM_OK;
  const auto destroy = [&](fusecomm_comm* each) {
    if (const fusecomm_status own = fusecomm_comm_destroy_within(each, patience);
        own != FUSECOMM_OK)
      status = own;
  };
  for (const auto& [peer, pair] : pairs) destroy(pair);
  destroy(comm);
  pool_->Close();
  return status;
}

c10d::ErrorType Backend::getError() {
  const WithoutGil without_gil;
  const fusecomm_status status = fusecomm_comm_check(Comm());
  if (status == FUSECOMM_OK) return c10d::ErrorType::SUCCESS;
  return status == FUSECOMM_TIMEOUT ? c10d::ErrorType::TIMEOUT : c10d::ErrorType::COMM_ERROR;
}

c10::intrusive_ptr<Work> Backend::NewWork(OpType type, std::chrono::milliseconds timeout) {
  if (timeout.count() <= 0) timeout = options_->timeout;
  auto work = c10::make_intrusive<Work>(rank_, type, calls_ + 1,
                                        timeout + std::exchange(extra_timeout_, {}), !has_gpu_);
  if (at::hasCallbacks()) work->state().Profile(options_->backend + ":" + TitleOf(type));
  return work;
}

template <typename Body>
Handle Backend::Start(OpType type, std::chrono::milliseconds timeout, Body body) {
  const at::AutoDispatchBelowADInplaceOrView unseen_by_autograd;
  std::unique_lock lock(mutex_);
  const bool coalescing = coalesced_ != nullptr;
  auto work = coalescing ? coalesced_ : NewWork(type, timeout);
  const bool is_excused = !coalescing && Excuses::Cover(type);
  if (is_excused) work->state().ExcuseLoss();
  TORCH_CHECK(
      is_excused || !Excuses::is_outside,
      "fusecomm: this process is yet to join its job in steps(), so until then no other rank "
      "takes part in its calls. Use fusecomm.torch.restartable, or leave the call out where "
      "FUSECOMM_JOIN is set");
  if (Excuses::is_outside) fusecomm_comm_abort(Comm(), "this process is yet to join its job");
  Calls calls(Comm(), work->state(),
              timeout.count() > 0 && coalescing ? timeout : work->getTimeout());
  body(calls, work->state());
  ++calls_;
  lock.unlock();
  if (!coalescing) work->state().Launch();
  return work;
}

void Backend::startCoalescing() {
  const std::scoped_lock lock(mutex_);
  coalesced_ = NewWork(OpType::COALESCED, {});
  coalesced_messages_.clear();
}

Handle Backend::endCoalescing() {
  const std::scoped_lock lock(mutex_);
  const c10::intrusive_ptr<Work> work = std::exchange(coalesced_, {});
  TORCH_CHECK(work != nullptr, "fusecomm: coalescing has not started");
  if (!coalesced_messages_.empty())
    Calls(Comm(), work->state(), options_->timeout).SendRecv(coalesced_messages_);
  work->state().Launch();
  return work;
}

Handle Backend::Post(Tensors& tensors, bool is_send, int peer, int tag) {
  const OpType recv = peer == FUSECOMM_ANY_SOURCE ? OpType::RECVANYSOURCE : OpType::RECV;
  return Start(is_send ? OpType::SEND : recv, {}, [&](Calls& calls, WorkState& state) {
    fusecomm_message message =
        MessageOf(is_send ? state.In(Only(tensors)) : state.Out(Only(tensors)), is_send, peer, tag);
    if (is_send) state.AddResult(tensors[0]);
    message.receipt = is_send ? nullptr : state.receipt();
    const bool on_gpu = !state.device().is_cpu();
    if (coalesced_ != nullptr) return coalesced_messages_.push_back(message);
    if (!on_gpu || eager_device_ || peer == rank_ || peer == FUSECOMM_ANY_SOURCE)
      return calls.SendRecv({message});
    // Like its pointToPoint: each pair has a communicator, and so needs no other rank to start.
    message.peer = peer < rank_ ? 0 : 1;
    message.receipt = nullptr;
    state.receipt()->source = peer;
    Calls(PairWith(peer), state, options_->timeout).SendRecv({message});
  });
}

Handle Backend::allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) {
  return Start(OpType::ALLREDUCE, options.timeout, [&](Calls& calls, WorkState& state) {
    if (Only(tensors).is_sparse()) return calls.SparseAllReduce(tensors[0], options.reduceOp);
    const at::Tensor buffer = state.Out(tensors[0]);
    calls.AllReduce(buffer, buffer, options.reduceOp);
  });
}

Handle Backend::allreduce_coalesced(Tensors& tensors,
                                    const c10d::AllreduceCoalescedOptions& options) {
  return Start(OpType::ALLREDUCE_COALESCED, options.timeout, [&](Calls& calls, WorkState& state) {
    state.BeginSpan(tensors);
    calls.AllReduce(state.In(tensors), state.Out(tensors), options.reduceOp);
  });
}

Handle Backend::reduce(Tensors& tensors, const c10d::ReduceOptions& options) {
  return Start(OpType::REDUCE, options.timeout, [&](Calls& calls, WorkState& state) {
    const bool is_root = rank_ == options.rootRank;
    const at::Tensor buffer = is_root ? state.Out(Only(tensors)) : state.In(Only(tensors));
    if (!is_root) state.AddResult(tensors[0]);
    calls.Reduce(buffer, is_root ? buffer : at::Tensor(), options.reduceOp,
                 static_cast<int>(options.rootRank));
  });
}

Handle Backend::broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) {
  return Start(OpType::BROADCAST, options.timeout, [&](Calls& calls, WorkState& state) {
    const bool is_root = rank_ == options.rootRank;
    if (is_root) state.AddResult(Only(tensors));
    calls.Broadcast(is_root ? state.In(tensors[0]) : state.Out(Only(tensors)),
                    static_cast<int>(options.rootRank));
  });
}

Handle Backend::allgather(TensorLists& outputs, Tensors& inputs,
                          const c10d::AllgatherOptions& options) {
  return Start(OpType::ALLGATHER, options.timeout, [&](Calls& calls, WorkState& state) {
    calls.AllGather(state.In(Only(inputs)), state.Out(Only(outputs)), CountsOf(outputs[0]));
  });
}

Handle Backend::_allgather_base(at::Tensor& output, at::Tensor& input,
                                const c10d::AllgatherOptions& options) {
  return Start(OpType::_ALLGATHER_BASE, options.timeout, [&](Calls& calls, WorkState& state) {
    calls.AllGather(state.In(input), state.Out(output));
  });
}

Handle Backend::allgather_coalesced(TensorLists& outputs, Tensors& inputs,
                                    const c10d::AllgatherOptions& options) {
  return Start(OpType::ALLGATHER_COALESCED, options.timeout, [&](Calls& calls, WorkState& state) {
    state.BeginSpan(inputs);
    Tensors all;
    for (const Tensors& of_one_rank : outputs) {
      TORCH_CHECK(CountsOf(of_one_rank) == CountsOf(inputs),
                  "fusecomm: each output list needs the sizes of the input list");
      all.insert(all.end(), of_one_rank.begin(), of_one_rank.end());
    }
    calls.AllGather(state.In(inputs), state.Out(all));
  });
}

Handle Backend::allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                const c10d::AllgatherOptions& options) {
  return Start(OpType::COALESCED, options.timeout, [&](Calls& calls, WorkState& state) {
    CheckPaired(outputs, inputs);
    for (size_t i = 0; i < inputs.size(); ++i)
      calls.AllGather(state.In(inputs[i]), state.Out(outputs[i]));
  });
}

Handle Backend::reduce_scatter(Tensors& outputs, TensorLists& inputs,
                               const c10d::ReduceScatterOptions& options) {
  return Start(OpType::REDUCE_SCATTER, options.timeout, [&](Calls& calls, WorkState& state) {
    const Tensors& parts = Only(inputs);
    calls.ReduceScatter(state.In(parts), state.Out(Only(outputs)), options.reduceOp,
                        CountsOf(parts));
  });
}

Handle Backend::_reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                                     const c10d::ReduceScatterOptions& options) {
  return Start(OpType::_REDUCE_SCATTER_BASE, options.timeout, [&](Calls& calls, WorkState& state) {
    calls.ReduceScatter(state.In(input), state.Out(output), options.reduceOp);
  });
}

Handle Backend::reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                const c10d::ReduceScatterOptions& options) {
  return Start(OpType::COALESCED, options.timeout, [&](Calls& calls, WorkState& state) {
    CheckPaired(outputs, inputs);
    for (size_t i = 0; i < inputs.size(); ++i)
      calls.ReduceScatter(state.In(inputs[i]), state.Out(outputs[i]), options.reduceOp);
  });
}

Handle Backend::gather(TensorLists& outputs, Tensors& inputs, const c10d::GatherOptions& options) {
  return Start(OpType::GATHER, options.timeout, [&](Calls& calls, WorkState& state) {
    const at::Tensor in = state.In(Only(inputs));
    calls.Gather(in,
                 rank_ == options.rootRank ? state.Out(OneForEachRank(Only(outputs), in, size_))
                                           : at::Tensor(),
                 static_cast<int>(options.rootRank));
  });
}

Handle Backend::gather_single(at::Tensor& output, at::Tensor& input,
                              const c10d::GatherOptions& options) {
  return Start(OpType::GATHER, options.timeout, [&](Calls& calls, WorkState& state) {
    const at::Tensor in = state.In(input);
    calls.Gather(in, rank_ == options.rootRank ? state.Out(output) : at::Tensor(),
                 static_cast<int>(options.rootRank));
  });
}

Handle Backend::scatter(Tensors& outputs, TensorLists& inputs,
                        const c10d::ScatterOptions& options) {
  return Start(OpType::SCATTER, options.timeout, [&](Calls& calls, WorkState& state) {
    const at::Tensor out = state.Out(Only(outputs));
    calls.Scatter(rank_ == options.rootRank ? state.In(OneForEachRank(Only(inputs), out, size_))
                                            : at::Tensor(),
                  out, static_cast<int>(options.rootRank));
  });
}

Handle Backend::alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& options) {
  return Start(OpType::ALLTOALL, options.timeout, [&](Calls& calls, WorkState& state) {
    calls.AllToAll(state.In(inputs), state.Out(outputs), CountsOf(inputs), CountsOf(outputs));
  });
}

Handle Backend::alltoall_base(at::Tensor& output, at::Tensor& input,
                              std::vector<int64_t>& output_splits,
                              std::vector<int64_t>& input_splits,
                              const c10d::AllToAllOptions& options) {
  return Start(OpType::ALLTOALL_BASE, options.timeout, [&](Calls& calls, WorkState& state) {
    calls.AllToAll(state.In(input), state.Out(output), SplitCounts(input, input_splits, size_),
                   SplitCounts(output, output_splits, size_));
  });
}

Handle Backend::barrier(const c10d::BarrierOptions& options) {
  if (has_gpu_) {
    const pybind11::gil_scoped_acquire gil;
    pybind11::module_::import("fusecomm.torch.backend.gpu").attr("drain_current_stream")();
  }
  return Start(OpType::BARRIER, options.timeout, [](Calls& calls, WorkState& state) {
    state.BeginSpan({});
    calls.Barrier();
  });
}

}  // namespace fusecomm::pytorch
