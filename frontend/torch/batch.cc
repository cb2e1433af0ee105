#include "batch.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/stack.h>

#include <algorithm>
#include <cstring>
#include <functional>
#include <numeric>

namespace shoal {
namespace {

// One of PyTorch's elements is `width` of the core's.
struct Element {
  int type;
  int64_t width = 1;
};

std::optional<Element> arithmetic_element(at::ScalarType type) {
  using Type = at::ScalarType;
  static constexpr std::pair<Type, int> kTypes[] = {
      {Type::Float, SHOAL_FLOAT32},
      {Type::BFloat16, SHOAL_BFLOAT16},
      {Type::Half, SHOAL_FLOAT16},
      {Type::Double, SHOAL_FLOAT64},
      {Type::Long, SHOAL_INT64},
      {Type::UInt64, SHOAL_UINT64},
      {Type::Int, SHOAL_INT32},
      {Type::UInt32, SHOAL_UINT32},
      {Type::Short, SHOAL_INT16},
      {Type::UInt16, SHOAL_UINT16},
      {Type::Char, SHOAL_INT8},
      {Type::Byte, SHOAL_UINT8},
      {Type::Bool, SHOAL_BOOL},
      {Type::Float8_e4m3fn, SHOAL_FLOAT8_E4M3_OCP},
      {Type::Float8_e5m2, SHOAL_FLOAT8_E5M2_OCP},
      {Type::Float8_e4m3fnuz, SHOAL_FLOAT8_E4M3_FNUZ},
      {Type::Float8_e5m2fnuz, SHOAL_FLOAT8_E5M2_FNUZ},
  };
  Type real = c10::toRealValueType(type);
  for (auto [theirs, ours] : kTypes) {
    if (theirs == real) return Element{ours, real == type ? 1 : 2};
  }
  return std::nullopt;
}

// Any type can travel as bytes. The others keep their names for diagnoses, and floats for compression.
Element moved_element(const at::Tensor& tensor) {
  auto element = arithmetic_element(tensor.scalar_type());
  return element && element->type <= SHOAL_BFLOAT16 ? *element : Element{SHOAL_UINT8, tensor.element_size()};
}

void check_types(at::TensorList tensors, const at::Tensor& model) {
  for (const auto& tensor : tensors) {
    if (tensor.dtype() != model.dtype()) {
      refuse("one call has tensors of ", tensor.scalar_type(), " and of ", model.scalar_type(), "; give them one type");
    }
  }
}

bool are_equal(const std::vector<int64_t>& counts) {
  return std::adjacent_find(counts.begin(), counts.end(), std::not_equal_to()) == counts.end();
}

std::vector<int64_t> offsets(const std::vector<int64_t>& counts) {
  std::vector<int64_t> starts(counts.size());
  std::exclusive_scan(counts.begin(), counts.end(), starts.begin(), int64_t{0});
  return starts;
}

bool is_transfer(const shoal_call& call) {
  return call.collective == SHOAL_SEND || call.collective == SHOAL_RECV || call.collective == SHOAL_SEND_TAGGED ||
         call.collective == SHOAL_RECV_TAGGED || (call.collective >= SHOAL_PUT && call.collective <= SHOAL_WAIT_SIGNAL);
}

bool is_receive(const shoal_call& call) {
  return call.collective == SHOAL_RECV || call.collective == SHOAL_RECV_TAGGED || call.collective == SHOAL_WAIT_SIGNAL;
}

}  // namespace

void Batch::all_reduce(const Tensor& tensor, const Reduction& reduction) {
  inputs.push_back(tensor);
  void* address = output(tensor, true);
  add_reduction(SHOAL_ALL_REDUCE, tensor, reduction, address, address);
}

void Batch::all_reduce(const Tensor& to, const Tensor& from, const Reduction& reduction) {
  check_types(to, from);
  if (to.sizes() != from.sizes()) refuse("the output is ", to.sizes(), " and the input ", from.sizes(), "; match them");
  void *dst = output(to), *src = input(from);
  add_reduction(SHOAL_ALL_REDUCE, from, reduction, dst, src);
}

void Batch::reduce(const Tensor& tensor, int64_t root, const Reduction& reduction) {
  void* src = root == rank_ ? output(tensor, true) : input(tensor);
  (root == rank_ ? inputs : results).push_back(tensor);
  add_reduction(SHOAL_REDUCE, tensor, reduction, root == rank_ ? src : nullptr, src, root);
}

void Batch::broadcast(const Tensor& tensor, int64_t root) {
  void* address = root == rank_ ? input(tensor) : output(tensor);
  (root == rank_ ? results : inputs).push_back(tensor);
  add_move(SHOAL_BROADCAST, tensor, address, address, root);
}

void Batch::all_gather(Tensors outputs, const Tensor& tensor) {
  Counts parts = counts("outputs", outputs, tensor);
  void *dst = output(outputs), *src = input(tensor);
  if (are_equal(parts)) {
    add_move(SHOAL_ALL_GATHER, tensor, dst, src);
  } else {
    add_move(SHOAL_ALL_GATHER_V, tensor, dst, src).dst_counts = keep(std::move(parts), tensor);
  }
}

void Batch::reduce_scatter(const Tensor& tensor, Tensors parts, const Reduction& reduction) {
  Counts lengths = counts("inputs", parts, tensor);
  void *dst = output(tensor), *src = input(parts);
  if (are_equal(lengths)) {
    add_reduction(SHOAL_REDUCE_SCATTER, tensor, reduction, dst, src);
    return;
  }
  shoal_call& call = add_reduction(SHOAL_REDUCE_SCATTER_V, tensor, reduction, dst, src);
  if (tensor.is_complex()) {
    for (int64_t& length : lengths) length *= 2;
  }
  call.src_counts = layouts_.emplace_back(std::move(lengths)).data();
}

void Batch::all_to_all(Tensors outputs, Tensors parts) {
  check_length("inputs", parts.size());
  const Tensor& model = parts[rank_];
  Counts received = counts("outputs", outputs, model), sent = counts("inputs", parts, model);
  void* dst = output(outputs);
  add_exchange(model, dst, parts, std::move(received), std::move(sent));
}

void Batch::all_gather_single(const Tensor& whole, const Tensor& part) {
  check_whole("output", whole, part);
  void *dst = output(whole), *src = input(part);
  add_move(SHOAL_ALL_GATHER, part, dst, src);
}

void Batch::reduce_scatter_single(const Tensor& part, const Tensor& whole, const Reduction& reduction) {
  check_whole("input", whole, part);
  void *dst = output(part), *src = input(whole);
  add_reduction(SHOAL_REDUCE_SCATTER, part, reduction, dst, src);
}

void Batch::all_to_all_single(const Tensor& to, const Tensor& from, at::IntArrayRef output_rows,
                              at::IntArrayRef input_rows) {
  check_types(to, from);
  Counts received = split("output", to, output_rows), sent = split("input", from, input_rows);
  void* dst = output(to);
  if (!output_rows.empty() || !input_rows.empty()) {
    add_exchange(from, dst, from, std::move(received), std::move(sent));
    return;
  }
  if (received != sent) {
    refuse("the output has ", to.numel(), " elements and the input ", from.numel(), "; give split sizes");
  }
  add_move(SHOAL_ALL_TO_ALL, from, dst, input(from)).count /= size_;
}

void Batch::all_to_all_dynamic(const Tensor& to, const Tensor& from, const Tensor& output_rows,
                               const Tensor& input_rows) {
  check_types(to, from);
  for (const Tensor& rows : {output_rows, input_rows}) {
    if (rows.scalar_type() != at::kLong || rows.dim() != 1)
      refuse("split sizes must be a vector of int64; convert them");
    check_length("split sizes", rows.numel());
    place(rows.device());
  }
  void *dst = output(to, true), *src = input(from);  // what no part covers stays as it is
  shoal_call& call = add_move(SHOAL_ALL_TO_ALL_DYNAMIC, from, dst, src);
  int64_t width = moved_element(from).width;
  call.dst_room = to.numel() * width;
  auto row = [&](const Tensor& t) { return t.numel() && t.dim() ? t.numel() / t.size(0) * width : width; };
  at::AutoDispatchBelowADInplaceOrView unseen;
  Tensor counts = at::stack({output_rows, input_rows});
  if (row(to) != row(from)) {
    counts[0].mul_(row(to)), counts[1].mul_(row(from));
  } else if (row(to) != 1) {
    counts.mul_(row(to));
  }
  Tensor starts = counts.cumsum(1).sub_(counts);
  call.dst_counts = counts.const_data_ptr<int64_t>(), call.src_counts = call.dst_counts + size_;
  call.dst_offsets = starts.const_data_ptr<int64_t>(), call.src_offsets = call.dst_offsets + size_;
  staged.append({counts, starts});
}

void Batch::gather(Tensors outputs, const Tensor& part, int64_t root) {
  if (root == rank_) check_even("outputs", outputs, part);
  void *dst = root == rank_ ? output(outputs) : nullptr, *src = input(part);
  add_move(SHOAL_GATHER, part, dst, src, root);
}

void Batch::gather_single(const Tensor& whole, const Tensor& part, int64_t root) {
  if (root == rank_) check_whole("output", whole, part);
  void *dst = root == rank_ ? output(whole) : nullptr, *src = input(part);
  add_move(SHOAL_GATHER, part, dst, src, root);
}

void Batch::scatter(const Tensor& part, Tensors parts, int64_t root) {
  if (root == rank_) check_even("inputs", parts, part);
  void *dst = output(part), *src = root == rank_ ? input(parts) : nullptr;
  add_move(SHOAL_SCATTER, part, dst, src, root);
}

void Batch::send(const Tensor& tensor, int64_t peer, int tag) {
  add_move(tensor.is_cpu() ? SHOAL_SEND_TAGGED : SHOAL_SEND, tensor, nullptr, input(tensor), peer).tag = tag;
}

void Batch::recv(const Tensor& tensor, int64_t peer, int tag) {
  if (peer == SHOAL_ANY_RANK && !tensor.is_cpu()) refuse("a GPU cannot receive from any rank; name the source");
  // A message may be shorter than a tensor on the CPU, whose rest then stays as it is.
  void* dst = output(tensor, tensor.is_cpu());
  shoal_call& call = add_move(tensor.is_cpu() ? SHOAL_RECV_TAGGED : SHOAL_RECV, tensor, dst, nullptr, peer);
  call.tag = tag;
  if (peer == SHOAL_ANY_RANK && calls.size() == 1) {
    source_ = std::make_unique<int32_t>(SHOAL_ANY_RANK);
    call.source = source_.get();
  }
}

void Batch::barrier(c10::Device where) {
  place(where);
  add(SHOAL_BARRIER, nullptr, nullptr);
}

void Batch::deliver() const {
  if (copies_.empty()) return;
  at::AutoDispatchBelowADInplaceOrView unseen;  // as the core's own writes are
  for (const auto& [to, from] : copies_) to.copy_(from);
}

void Batch::release_inputs() {
  inputs.clear();
  staged.clear();
  copies_.clear();
}

bool Batch::only_transfers() const { return std::all_of(calls.begin(), calls.end(), is_transfer); }

bool Batch::only_receives() const { return std::all_of(calls.begin(), calls.end(), is_receive); }

int Batch::source_rank() const {
  if (calls.size() != 1 || !only_receives()) {
    refuse("only a lone receive has a source rank; ask the work that irecv returned");
  }
  return source_ ? *source_ : calls[0].root;
}

shoal_call& Batch::add(int collective, void* dst, const void* src, int64_t root) {
  if (root != static_cast<int32_t>(root)) refuse("there is no rank ", root, "; ranks run from 0 to ", size_ - 1);
  shoal_call call{};
  call.collective = collective, call.dst = dst, call.src = src, call.root = root, call.compression = compression;
  return calls.emplace_back(call);
}

shoal_call& Batch::add_move(int collective, const Tensor& part, void* dst, const void* src, int64_t root) {
  Element element = moved_element(part);
  shoal_call& call = add(collective, dst, src, root);
  call.type = element.type, call.count = part.numel() * element.width;
  return call;
}

shoal_call& Batch::add_reduction(int collective, const Tensor& part, const Reduction& reduction, void* dst,
                                 const void* src, int64_t root) {
  auto element = arithmetic_element(part.scalar_type());
  if (!element) refuse(part.scalar_type(), " can be moved but not reduced; convert the tensor to a wider type");
  if (part.is_complex() && reduction.op != SHOAL_SUM && reduction.op != SHOAL_AVG) {
    refuse("complex tensors can only be summed or averaged; reduce torch.view_as_real of the tensor");
  }
  shoal_call& call = add(collective, dst, src, root);
  call.type = element->type, call.count = part.numel() * element->width, call.op = reduction.op;
  if (!std::holds_alternative<std::monostate>(reduction.factor)) set_factor(call, reduction, part);
  return call;
}

void Batch::add_exchange(const Tensor& model, void* dst, Tensors parts, Counts received, Counts sent) {
  void* src = input(parts);
  if (src && src == dst) src = stage(parts, true, false);  // parts of different lengths cannot trade places
  shoal_call& call = add_move(SHOAL_ALL_TO_ALL_V, model, dst, src);
  call.dst_offsets = keep(offsets(received), model), call.src_offsets = keep(offsets(sent), model);
  call.dst_counts = keep(std::move(received), model), call.src_counts = keep(std::move(sent), model);
}

void Batch::set_factor(shoal_call& call, const Reduction& reduction, const Tensor& model) {
  if (!model.is_floating_point() && !model.is_complex()) {
    refuse("PREMUL_SUM does not apply to ", model.scalar_type(), "; use a float type");
  }
  at::AutoDispatchBelowADInplaceOrView unseen;
  at::ScalarType type = c10::toRealValueType(model.scalar_type());
  const Tensor* given = std::get_if<Tensor>(&reduction.factor);
  if (given && !given->is_cpu() && !model.is_cpu()) {
    call.factor = reinterpret_cast<uintptr_t>(staged.emplace_back(given->to(model.device(), type)).const_data_ptr());
    call.factor_kind = SHOAL_FACTOR_ADDRESS;
    return;
  }
  Tensor value = at::scalar_tensor(given ? given->item().toDouble() : std::get<double>(reduction.factor), type);
  std::memcpy(&call.factor, value.const_data_ptr(), value.element_size());
  call.factor_kind = SHOAL_FACTOR_VALUE;
}

const int64_t* Batch::keep(Counts lengths, const Tensor& model) {
  int64_t width = moved_element(model).width;
  for (int64_t& length : lengths) length *= width;
  return layouts_.emplace_back(std::move(lengths)).data();
}

void Batch::place(c10::Device where) {
  if (where.is_cpu()) where = c10::kCPU;  // without an index
  if (!device && !where.is_cpu() && !where.is_cuda()) refuse("a tensor is on ", where, "; move it to the CPU or a GPU");
  if (device && where != *device) {
    refuse("one call has tensors on ", *device, " and on ", where, "; put them on one device");
  }
  device = where;
}

// Checks tensors, and says whether one stretch of memory holds their values, in order.
bool Batch::is_flat(Tensors tensors) {
  bool flat = true;
  const char* end = nullptr;
  for (const auto& tensor : tensors) {
    place(tensor.device());
    if (tensor.layout() != at::kStrided || tensor.is_nested() || tensor.is_quantized()) {
      refuse("this call takes no sparse, nested or quantized tensor; pass a dense one");
    }
    auto* start = tensor.has_storage() ? static_cast<const char*>(tensor.const_data_ptr()) : nullptr;
    if (!start && tensor.numel()) refuse("a tensor has no memory of its own; pass the plain tensor inside it");
    flat = flat && tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg() &&
           (&tensor == tensors.begin() || (start && start == end && tensor.is_alias_of(tensors[0])));
    end = start + tensor.nbytes();
  }
  return flat;
}

void* Batch::stage(Tensors tensors, bool read, bool written) {
  at::AutoDispatchBelowADInplaceOrView unseen;
  int64_t count = 0;
  for (const auto& tensor : tensors) count += tensor.numel();
  Tensor flat = staged.emplace_back(at::empty({count}, tensors[0].options()));
  int64_t start = 0;
  for (const auto& tensor : tensors) {
    if (written && tensor.numel() && at::has_internal_overlap(tensor) == at::MemOverlap::Yes) {
      refuse("an output is expanded, so its elements share memory; clone it first");
    }
    Tensor part = flat.narrow(0, start, tensor.numel()).view(tensor.sizes());
    start += tensor.numel();
    if (read) part.copy_(tensor);
    if (written) copies_.emplace_back(tensor, std::move(part));
  }
  return flat.mutable_data_ptr();
}

void* Batch::input(Tensors tensors) {
  inputs.append(tensors.begin(), tensors.end());
  return is_flat(tensors) ? const_cast<void*>(tensors[0].const_data_ptr()) : stage(tensors, true, false);
}

void* Batch::output(Tensors tensors, bool read) {
  results.append(tensors.begin(), tensors.end());
  return is_flat(tensors) ? tensors[0].mutable_data_ptr() : stage(tensors, read, true);
}

void Batch::check_length(const std::string& role, size_t length) const {
  if (length != static_cast<size_t>(size_)) {
    refuse("there are ", length, " ", role, " for ", size_, " ranks; give one for each rank");
  }
}

void Batch::check_whole(const char* role, const Tensor& whole, const Tensor& part) const {
  check_types(whole, part);
  if (whole.numel() != size_ * part.numel()) {
    refuse("the ", role, " has ", whole.numel(), " elements; give it ", size_, " ranks x ", part.numel());
  }
}

void Batch::check_even(const char* role, Tensors tensors, const Tensor& own) const {
  if (!are_equal(counts(role, tensors, own))) {
    refuse("the ", role, " differ in length; give each ", own.numel(), " elements");
  }
}

Batch::Counts Batch::counts(const char* role, Tensors tensors, const Tensor& own) const {
  check_length(role, tensors.size());
  check_types(tensors, own);
  Counts lengths;
  for (const auto& tensor : tensors) lengths.push_back(tensor.numel());
  if (lengths[rank_] != own.numel()) {
    refuse("entry ", rank_, " of the ", role, " has ", lengths[rank_], " elements; give it ", own.numel());
  }
  return lengths;
}

Batch::Counts Batch::split(const char* role, const Tensor& tensor, at::IntArrayRef rows) const {
  int64_t total = tensor.dim() ? tensor.size(0) : 1;
  if (rows.empty()) {
    if (total % size_)
      refuse("the ", role, "'s ", total, " rows do not divide among ", size_, " ranks; give split sizes");
    return Counts(size_, tensor.numel() / size_);
  }
  check_length(std::string(role) + " split sizes", rows.size());
  if (std::any_of(rows.begin(), rows.end(), [&](int64_t count) { return count < 0 || count > total; }) ||
      std::accumulate(rows.begin(), rows.end(), int64_t{0}) != total) {
    refuse("the ", role, " split sizes are ", rows, "; give counts that add up to its ", total, " rows");
  }
  Counts lengths = rows.vec();
  for (int64_t& length : lengths) length *= total ? tensor.numel() / total : 0;
  return lengths;
}

}  // namespace shoal
