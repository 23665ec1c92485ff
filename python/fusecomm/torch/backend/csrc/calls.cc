#include "calls.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/sparse_coo_tensor.h>

#include <map>
#include <numeric>

namespace fusecomm::pytorch {
namespace {

// How the C ABI sees a tensor's element: as `lanes` of `dtype`.
struct Element {
  fusecomm_dtype dtype;
  size_t lanes = 1;

  size_t Count(const at::Tensor& tensor) const { return tensor.numel() * lanes; }
  Counts Scale(Counts counts) const {
    for (size_t& count : counts) count *= lanes;
    return counts;
  }
};

Element ElementOf(const at::Tensor& tensor) {
  switch (tensor.scalar_type()) {
    case at::kFloat:
      return {FUSECOMM_FLOAT32};
    case at::kDouble:
      return {FUSECOMM_FLOAT64};
    case at::kHalf:
      return {FUSECOMM_FLOAT16};
    case at::kBFloat16:
      return {FUSECOMM_BFLOAT16};
    case at::kChar:
      return {FUSECOMM_INT8};
    case at::kShort:
      return {FUSECOMM_INT16};
    case at::kInt:
      return {FUSECOMM_INT32};
    case at::kLong:
      return {FUSECOMM_INT64};
    case at::kComplexHalf:
      return {FUSECOMM_FLOAT16, 2};
    case at::kComplexFloat:
      return {FUSECOMM_FLOAT32, 2};
    case at::kComplexDouble:
      return {FUSECOMM_FLOAT64, 2};
    default:
      return {FUSECOMM_UINT8, tensor.itemsize()};
  }
}

// For a message, whose receiver compares it.
Element ExactElementOf(const at::Tensor& tensor) {
  static const std::map<at::ScalarType, fusecomm_dtype> kOnlyMoved = {
      {at::kBool, FUSECOMM_BOOL},
      {at::kUInt16, FUSECOMM_UINT16},
      {at::kUInt32, FUSECOMM_UINT32},
      {at::kUInt64, FUSECOMM_UINT64},
      {at::kFloat8_e4m3fn, FUSECOMM_FLOAT8_E4M3},
      {at::kFloat8_e5m2, FUSECOMM_FLOAT8_E5M2}};
  const auto found = kOnlyMoved.find(tensor.scalar_type());
  return found != kOnlyMoved.end() ? Element{found->second} : ElementOf(tensor);
}

fusecomm_op OpOf(const c10d::ReduceOp& op, const at::Tensor& tensor) {
  using enum c10d::ReduceOp::RedOpType;
  const bool boolean = tensor.scalar_type() == at::kBool;
  const bool linear = op == SUM || op == AVG || op == PREMUL_SUM;
  TORCH_CHECK(
      ElementOf(tensor).dtype != FUSECOMM_UINT8 || boolean || tensor.scalar_type() == at::kByte,
      "fusecomm: ", tensor.dtype(), " can be moved but not reduced");
  TORCH_CHECK(linear || !tensor.is_complex(),
              "fusecomm: complex tensors can only be summed or averaged");
  TORCH_CHECK(op != AVG || !boolean, "fusecomm: bool tensors cannot be averaged");
  switch (op) {
    case SUM:
    case PREMUL_SUM:
      return boolean ? FUSECOMM_BOR : FUSECOMM_SUM;
    case AVG:
      return FUSECOMM_AVG;
    case PRODUCT:
      return FUSECOMM_PROD;
    case MIN:
      return FUSECOMM_MIN;
    case MAX:
      return FUSECOMM_MAX;
    case BAND:
      return FUSECOMM_BAND;
    case BOR:
      return FUSECOMM_BOR;
    case BXOR:
      return FUSECOMM_BXOR;
    default:
      TORCH_CHECK(false, "fusecomm: unknown reduce op");
  }
}

void* DataOf(const at::Tensor& tensor) { return tensor.defined() ? tensor.data_ptr() : nullptr; }

bool IsFloat8(const at::Tensor& tensor) {
  return tensor.scalar_type() == at::kFloat8_e4m3fn || tensor.scalar_type() == at::kFloat8_e5m2;
}

bool AreEqual(const Counts& counts) {
  return std::ranges::adjacent_find(counts, std::not_equal_to()) == counts.end();
}

}  // namespace

Counts CountsOf(const Tensors& tensors) {
  Counts counts(tensors.size());
  std::ranges::transform(tensors, counts.begin(),
                         [](const at::Tensor& tensor) { return tensor.numel(); });
  return counts;
}

fusecomm_message MessageOf(const at::Tensor& tensor, bool is_send, int peer, int tag) {
  const Element element = ExactElementOf(tensor);
  return {.is_send = is_send ? 1 : 0,
          .peer = peer,
          .tag = tag,
          .data = tensor.data_ptr(),
          .count = element.Count(tensor),
          .dtype = element.dtype};
}

const fusecomm_call_options* Calls::Options() {
  const at::Device device = state_.device();
  if (!device.is_cpu()) Check(fusecomm_comm_open_gpu(comm_, device.index()));
  options_ = {.struct_size = sizeof(options_),
              .memory = device.is_cpu() ? FUSECOMM_HOST : FUSECOMM_DEVICE,
              .stream = CurrentStream(device),
              .timeout_seconds = std::chrono::duration<double>(timeout_).count(),
              .same_dtype = 1,
              .same_count = 1};
  return &options_;
}

// Float8 is reduced as float32, and rounded once.
at::Tensor Calls::Widened(const at::Tensor& in) { return state_.In(in.to(at::kFloat)); }

at::Tensor Calls::Narrowing(const at::Tensor& out) {
  if (!out.defined()) return out;
  at::Tensor wide = state_.In(at::empty(out.sizes(), out.options().dtype(at::kFloat)));
  state_.FirstAfterwards([out, wide] { out.copy_(wide); });
  return wide;
}

at::Tensor Calls::Premultiplied(const at::Tensor& in, const c10d::ReduceOp& op) {
  if (op != c10d::ReduceOp::PREMUL_SUM) return in;
  const auto& factor = static_cast<const c10d::NCCLPreMulSumSupplement&>(*op.supplement_);
  TORCH_CHECK(in.is_floating_point(), "fusecomm: a premultiplied sum needs floats");
  return state_.In(factor.tensor_factor.defined() ? in.mul(factor.tensor_factor.reshape({}))
                                                  : in.mul(factor.double_factor));
}

// A copy of `in`, if it overlaps `out` other than as the call allows for working in place.
at::Tensor Calls::Apart(const at::Tensor& in, const at::Tensor& out,
                        std::optional<int64_t> in_place_offset) {
  const int64_t offset =
      reinterpret_cast<intptr_t>(in.data_ptr()) - reinterpret_cast<intptr_t>(out.data_ptr());
  const bool overlap =
      offset < static_cast<int64_t>(out.nbytes()) && -offset < static_cast<int64_t>(in.nbytes());
  return overlap && offset != in_place_offset ? state_.In(in.clone()) : in;
}

void Calls::CheckParts(const at::Tensor& part, const at::Tensor& whole,
                       const Counts& counts) const {
  TORCH_CHECK(part.dtype() == whole.dtype(),
              "fusecomm: the input and the output have different dtypes: ", part.dtype(), " and ",
              whole.dtype());
  if (counts.empty()) {
    TORCH_CHECK(whole.numel() == part.numel() * size_, "fusecomm: the whole has ", whole.numel(),
                " elements, but ", size_, " ranks x ", part.numel(), " are needed");
    return;
  }
  TORCH_CHECK(std::cmp_equal(counts.size(), size_), "fusecomm: the list has ", counts.size(),
              " tensors for ", size_, " ranks");
  TORCH_CHECK(std::cmp_equal(counts[rank_], part.numel()), "fusecomm: this rank's tensor has ",
              part.numel(), " elements, but its place in the list has ", counts[rank_]);
}

void Calls::AllReduce(const at::Tensor& in, const at::Tensor& out, const c10d::ReduceOp& op) {
  if (IsFloat8(in)) return AllReduce(Widened(in), Narrowing(out), op);
  const Element element = ElementOf(in);
  Check(fusecomm_all_reduce(comm_, Premultiplied(in, op).data_ptr(), out.data_ptr(),
                            element.Count(in), element.dtype, OpOf(op, in), Options(),
                            state_.NextRequest()));
}

// Gathers all ranks' entries, which needs their numbers first.
void Calls::SparseAllReduce(const at::Tensor& tensor, const c10d::ReduceOp& op) {
  TORCH_CHECK(op == c10d::ReduceOp::SUM, "fusecomm: sparse tensors can only be summed");
  const at::Tensor own = tensor.coalesce();
  const auto counting = std::make_shared<WorkState>();
  const at::Tensor entries = counting->Out(at::empty({size_}, at::kLong));
  Calls(comm_, *counting, timeout_)
      .AllGather(counting->In(at::scalar_tensor(own._nnz(), at::kLong)), entries);
  counting->Abandon();
  counting->Wait({});

  const auto gather_rows = [&](const at::Tensor& rows) {
    std::vector<int64_t> shape = rows.sizes().vec();
    shape[0] = entries.sum().item<int64_t>();
    Counts counts(entries.data_ptr<int64_t>(), entries.data_ptr<int64_t>() + size_);
    for (size_t& count : counts) count *= c10::multiply_integers(rows.sizes().slice(1));
    at::Tensor all = state_.In(at::empty(shape, rows.options()));
    AllGather(state_.In(rows), all, counts);
    return all;
  };
  const at::Tensor indices = gather_rows(own._indices().t());
  const at::Tensor values = gather_rows(own._values());
  state_.AddResult(tensor);
  state_.Afterwards([=] {
    const c10::InferenceMode like_the_tensor(tensor.is_inference());
    const at::AutoGradMode no_grad(false);
    tensor.copy_(
        at::sparse_coo_tensor(indices.t(), values, tensor.sizes(), tensor.options()).coalesce());
  });
}

void Calls::Reduce(const at::Tensor& in, const at::Tensor& out, const c10d::ReduceOp& op,
                   int root) {
  if (IsFloat8(in)) return Reduce(Widened(in), Narrowing(out), op, root);
  const Element element = ElementOf(in);
  Check(fusecomm_reduce(comm_, Premultiplied(in, op).data_ptr(), DataOf(out), element.Count(in),
                        element.dtype, OpOf(op, in), root, Options(), state_.NextRequest()));
}

void Calls::ReduceScatter(const at::Tensor& in, const at::Tensor& out, const c10d::ReduceOp& op,
                          const Counts& counts) {
  CheckParts(out, in, counts);
  if (IsFloat8(in)) return ReduceScatter(Widened(in), Narrowing(out), op, counts);
  const Element element = ElementOf(in);
  const void* const source =
      Apart(Premultiplied(in, op), out, -rank_ * static_cast<int64_t>(out.nbytes())).data_ptr();
  Check(AreEqual(counts)
            ? fusecomm_reduce_scatter(comm_, source, out.data_ptr(), element.Count(out),
                                      element.dtype, OpOf(op, in), Options(), state_.NextRequest())
            : fusecomm_reduce_scatterv(comm_, source, out.data_ptr(), element.Scale(counts).data(),
                                       element.dtype, OpOf(op, in), Options(),
                                       state_.NextRequest()));
}

void Calls::AllGather(const at::Tensor& in, const at::Tensor& out, const Counts& counts) {
  CheckParts(in, out, counts);
  const Element element = ElementOf(in);
  const void* const source = Apart(in, out, rank_ * in.nbytes()).data_ptr();
  Check(AreEqual(counts)
            ? fusecomm_all_gather(comm_, source, out.data_ptr(), element.Count(in), element.dtype,
                                  Options(), state_.NextRequest())
            : fusecomm_all_gatherv(comm_, source, out.data_ptr(), element.Scale(counts).data(),
                                   element.dtype, Options(), state_.NextRequest()));
}

void Calls::Broadcast(const at::Tensor& buffer, int root) {
  const Element element = ElementOf(buffer);
  Check(fusecomm_broadcast(comm_, buffer.data_ptr(), buffer.data_ptr(), element.Count(buffer),
                           element.dtype, root, Options(), state_.NextRequest()));
}

void Calls::Gather(const at::Tensor& in, const at::Tensor& out, int root) {
  if (out.defined()) CheckParts(in, out, {});
  const Element element = ElementOf(in);
  Check(fusecomm_gather(comm_, in.data_ptr(), DataOf(out), element.Count(in), element.dtype, root,
                        Options(), state_.NextRequest()));
}

void Calls::Scatter(const at::Tensor& in, const at::Tensor& out, int root) {
  if (in.defined()) CheckParts(out, in, {});
  const Element element = ElementOf(out);
  Check(fusecomm_scatter(comm_, DataOf(in), out.data_ptr(), element.Count(out), element.dtype, root,
                         Options(), state_.NextRequest()));
}

// Always the uneven call, since a rank cannot tell whether the others' parts are even too.
void Calls::AllToAll(const at::Tensor& in, const at::Tensor& out, const Counts& sent,
                     const Counts& received) {
  TORCH_CHECK(in.dtype() == out.dtype(),
              "fusecomm: the input and the output have different dtypes: ", in.dtype(), " and ",
              out.dtype());
  TORCH_CHECK(std::cmp_equal(sent.size(), size_) && sent.size() == received.size(),
              "fusecomm: all_to_all has ", sent.size(), " inputs and ", received.size(),
              " outputs for ", size_, " ranks");
  const Element element = ElementOf(in);
  Check(fusecomm_alltoallv(
      comm_, Apart(in, out, std::nullopt).data_ptr(), element.Scale(sent).data(), out.data_ptr(),
      element.Scale(received).data(), element.dtype, Options(), state_.NextRequest()));
}

void Calls::Barrier() { Check(fusecomm_barrier(comm_, Options(), state_.NextRequest())); }

void Calls::SendRecv(const std::vector<fusecomm_message>& messages) {
  Check(
      fusecomm_send_recv(comm_, messages.data(), messages.size(), Options(), state_.NextRequest()));
}

}  // namespace fusecomm::pytorch
