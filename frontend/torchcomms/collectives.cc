#include "backend.h"

namespace shoal::torchcomms {
namespace {

Reduction reduction(const tc::ReduceOp& op) {
  using Type = tc::ReduceOp::RedOpType;
  switch (op.type()) {
    case Type::SUM:
      return {SHOAL_SUM};
    case Type::PRODUCT:
      return {SHOAL_PROD};
    case Type::MIN:
      return {SHOAL_MIN};
    case Type::MAX:
      return {SHOAL_MAX};
    case Type::BAND:
      return {SHOAL_AND};
    case Type::BOR:
      return {SHOAL_OR};
    case Type::BXOR:
      return {SHOAL_XOR};
    case Type::AVG:
      return {SHOAL_AVG};
    case Type::PREMUL_SUM:
      return std::visit([](const auto& factor) { return Reduction{SHOAL_SUM, factor}; }, op.factor().value());
  }
  refuse("Torchcomms' reduction number ", int(op.type()), " is unknown; use another");
}

// Torchcomms 0.3 has no tags.
template <typename Options>
int tag(const Options& options) {
  if constexpr (requires { options.tag; }) return options.tag;
  return 0;
}

at::IntArrayRef as_signed(const std::vector<uint64_t>& rows) {
  return {reinterpret_cast<const int64_t*>(rows.data()), rows.size()};
}

}  // namespace

template <typename Options, typename Add>
WorkPointer Backend::issue(const char* title, bool async_op, const Options& options, Add add, std::optional<int> peer) {
  auto open = group();
  Batch batch = open->batch();
  batch.compression = hinted_compression(options.hints).value_or(compression_);
  add(batch);
  return start(*open, std::move(batch),
               {.asynchronous = async_op, .timeout = options.timeout, .peer = peer, .title = title});
}

WorkPointer Backend::start(Group& group, Batch batch, Launch launch) {
  bool on_host = !batch.device || batch.device->is_cpu(), has_timeout = launch.timeout.count() > 0;
  // Torchcomms completes the future of a failed call on the CPU as a success, and DDP would step with what it found.
  // So torch.distributed's collectives, which all have a timeout, end or fail before they return.
  if (on_host && has_timeout && !batch.only_transfers()) launch.asynchronous = false;
  launch.always_work = !on_host;

  c10::intrusive_ptr<shoal::Work> calls;
  try {
    calls = group.launch(std::move(batch), launch);
  } catch (const Error& error) {
    note_failure(error);
    throw;
  }
  if (on_host && !launch.asynchronous) return c10::make_intrusive<tc::TorchWorkCompleted>();
  // Memory that is freed behind the calls, on their own stream, can be used again at once.
  if (!launch.asynchronous) static_cast<StreamWork&>(*calls).release_tensors();
  auto on_failure = [weak = weak_from_this()](const Error& error) {
    if (auto backend = weak.lock()) backend->note_failure(error);
  };
  return Work::follow(std::move(calls), {launch.timeout, options_.timeout}, on_failure);
}

WorkPointer Backend::send(const Tensor& tensor, int peer, bool async_op, const tc::SendOptions& options) {
  return issue("shoal:send", async_op, options, [&](Batch& b) { b.send(tensor, peer, tag(options)); }, peer);
}

WorkPointer Backend::recv(Tensor& tensor, int peer, bool async_op, const tc::RecvOptions& options) {
  return issue("shoal:recv", async_op, options, [&](Batch& b) { b.recv(tensor, peer, tag(options)); }, peer);
}

WorkPointer Backend::batch_op_issue(const std::vector<tc::BatchSendRecv::P2POp>& ops, bool async_op,
                                    const tc::BatchP2POptions& options) {
  if (ops.empty()) return c10::make_intrusive<tc::TorchWorkCompleted>();
  return issue("shoal:batch", async_op, options, [&](Batch& b) {
    for (const auto& op : ops) {
      op.type == tc::BatchSendRecv::P2POp::OpType::SEND ? b.send(op.tensor, op.peer) : b.recv(op.tensor, op.peer);
    }
  });
}

WorkPointer Backend::broadcast(Tensor& tensor, int root, bool async_op, const tc::BroadcastOptions& options) {
  return issue("shoal:broadcast", async_op, options, [&](Batch& b) { b.broadcast(tensor, root); });
}

WorkPointer Backend::all_reduce(Tensor& tensor, const tc::ReduceOp& op, bool async_op,
                                const tc::AllReduceOptions& options) {
  return issue("shoal:all_reduce", async_op, options, [&](Batch& b) { b.all_reduce(tensor, reduction(op)); });
}

WorkPointer Backend::reduce(const Tensor& tensor, int root, const tc::ReduceOp& op, bool async_op,
                            const tc::ReduceOptions& options) {
  return issue("shoal:reduce", async_op, options, [&](Batch& b) { b.reduce(tensor, root, reduction(op)); });
}

WorkPointer Backend::all_gather(const Tensors& outputs, const Tensor& input, bool async_op,
                                const tc::AllGatherOptions& options) {
  return issue("shoal:all_gather", async_op, options, [&](Batch& b) { b.all_gather(outputs, input); });
}

WorkPointer Backend::all_gather_v(const Tensors& outputs, const Tensor& input, bool async_op,
                                  const tc::AllGatherOptions& options) {
  return all_gather(outputs, input, async_op, options);
}

WorkPointer Backend::all_gather_single(Tensor& output, const Tensor& input, bool async_op,
                                       const tc::AllGatherSingleOptions& options) {
  return issue("shoal:all_gather", async_op, options, [&](Batch& b) { b.all_gather_single(output, input); });
}

WorkPointer Backend::reduce_scatter(Tensor& output, const Tensors& inputs, const tc::ReduceOp& op, bool async_op,
                                    const tc::ReduceScatterOptions& options) {
  return issue("shoal:reduce_scatter", async_op, options,
               [&](Batch& b) { b.reduce_scatter(output, inputs, reduction(op)); });
}

WorkPointer Backend::reduce_scatter_v(Tensor& output, const Tensors& inputs, const tc::ReduceOp& op, bool async_op,
                                      const tc::ReduceScatterOptions& options) {
  return reduce_scatter(output, inputs, op, async_op, options);
}

WorkPointer Backend::reduce_scatter_single(Tensor& output, const Tensor& input, const tc::ReduceOp& op, bool async_op,
                                           const tc::ReduceScatterSingleOptions& options) {
  return issue("shoal:reduce_scatter", async_op, options,
               [&](Batch& b) { b.reduce_scatter_single(output, input, reduction(op)); });
}

WorkPointer Backend::all_to_all(const Tensors& outputs, const Tensors& inputs, bool async_op,
                                const tc::AllToAllOptions& options) {
  return issue("shoal:all_to_all", async_op, options, [&](Batch& b) { b.all_to_all(outputs, inputs); });
}

WorkPointer Backend::all_to_all_single(Tensor& output, const Tensor& input, bool async_op,
                                       const tc::AllToAllSingleOptions& options) {
  return issue("shoal:all_to_all", async_op, options, [&](Batch& b) { b.all_to_all_single(output, input); });
}

WorkPointer Backend::all_to_all_v_single(Tensor& output, const Tensor& input, const std::vector<uint64_t>& output_rows,
                                         const std::vector<uint64_t>& input_rows, bool async_op,
                                         const tc::AllToAllvSingleOptions& options) {
  return issue("shoal:all_to_all", async_op, options,
               [&](Batch& b) { b.all_to_all_single(output, input, as_signed(output_rows), as_signed(input_rows)); });
}

WorkPointer Backend::device_alltoallv_single(const Tensor& output, const Tensor& input, const Tensor& output_rows,
                                             const Tensor& input_rows, bool async_op) {
  return issue("shoal:all_to_all", async_op, tc::AllToAllvSingleOptions(),
               [&](Batch& b) { b.all_to_all_dynamic(output, input, output_rows, input_rows); });
}

WorkPointer Backend::scatter(Tensor& output, const Tensors& inputs, int root, bool async_op,
                             const tc::ScatterOptions& options) {
  return issue("shoal:scatter", async_op, options, [&](Batch& b) { b.scatter(output, inputs, root); });
}

WorkPointer Backend::gather(const Tensors& outputs, const Tensor& input, int root, bool async_op,
                            const tc::GatherOptions& options) {
  return issue("shoal:gather", async_op, options, [&](Batch& b) { b.gather(outputs, input, root); });
}

WorkPointer Backend::gather_single(Tensor& output, const Tensor& input, int root, bool async_op,
                                   const tc::GatherSingleOptions& options) {
  return issue("shoal:gather", async_op, options, [&](Batch& b) { b.gather_single(output, input, root); });
}

// Until a tensor has told the GPU, there is nothing on one to wait for.
WorkPointer Backend::barrier(bool async_op, const tc::BarrierOptions& options) {
  at::Device where = device_.is_cpu() ? device_ : group()->device().value_or(at::kCPU);
  return issue("shoal:barrier", async_op, options, [&](Batch& b) { b.barrier(where); });
}

// A persistent all-gather is an ordinary one whose output stays registered.
Backend::AllGatherPHandle Backend::all_gather_p_init(Tensor& output, const tc::AllGatherPInitOptions&) {
  tensor_register(output);
  persistent_outputs_.emplace(++last_persistent_handle_, output);
  return reinterpret_cast<AllGatherPHandle>(last_persistent_handle_);
}

WorkPointer Backend::all_gather_p_exec(AllGatherPHandle handle, const Tensor& input, bool async_op,
                                       const tc::AllGatherPExecOptions& options) {
  return issue("shoal:all_gather", async_op, options,
               [&](Batch& b) { b.all_gather_single(persistent_output(handle), input); });
}

void Backend::all_gather_p_free(AllGatherPHandle handle) {
  Tensor output = persistent_output(handle);
  persistent_outputs_.erase(reinterpret_cast<uintptr_t>(handle));
  tensor_deregister(output);
}

const at::Tensor& Backend::persistent_output(AllGatherPHandle handle) const {
  auto found = persistent_outputs_.find(reinterpret_cast<uintptr_t>(handle));
  if (found == persistent_outputs_.end()) refuse("the handle is unknown or freed; pass one from all_gather_p_init");
  return found->second;
}

}  // namespace shoal::torchcomms
