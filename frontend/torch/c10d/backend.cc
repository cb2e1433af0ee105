#include "backend.h"

#include <ATen/record_function.h>
#include <c10/util/hash.h>

#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "sparse.h"

namespace shoal {
namespace {

using c10d::OpType;

// shrink_group's SHRINK_ABORT.
constexpr int kShrinkAbort = 1;

Reduction reduction_of(const c10d::ReduceOp& op) {
  using Op = c10d::ReduceOp;
  static constexpr std::pair<Op::RedOpType, int> kOps[] = {
      {Op::SUM, SHOAL_SUM}, {Op::AVG, SHOAL_AVG},  {Op::PRODUCT, SHOAL_PROD}, {Op::MIN, SHOAL_MIN},
      {Op::MAX, SHOAL_MAX}, {Op::BAND, SHOAL_AND}, {Op::BOR, SHOAL_OR},       {Op::BXOR, SHOAL_XOR},
  };
  for (auto [theirs, ours] : kOps) {
    if (theirs == op.op_) return {ours};
  }
  if (op.op_ != Op::PREMUL_SUM || !op.supplement_) refuse("there is no reduction ", int{op.op_}, "; use a ReduceOp");
  const auto& factor = static_cast<const c10d::NCCLPreMulSumSupplement&>(*op.supplement_);
  if (factor.tensor_factor.defined()) return {SHOAL_SUM, factor.tensor_factor};
  return {SHOAL_SUM, factor.double_factor};
}

at::Tensor& only(Backend::Tensors& tensors) {
  if (tensors.size() != 1) refuse("a rank gave ", tensors.size(), " tensors; give one");
  return tensors[0];
}

at::TensorList only(const Backend::Lists& lists) {
  if (lists.size() > 1) refuse("a rank gave ", lists.size(), " lists of tensors; give one");
  return lists.empty() ? at::TensorList() : lists[0];
}

void check_pairs(at::TensorList outputs, at::TensorList inputs) {
  if (outputs.size() != inputs.size()) {
    refuse("there are ", inputs.size(), " inputs and ", outputs.size(), " outputs; give as many of each");
  }
}

}  // namespace

Backend::Backend(c10::intrusive_ptr<c10d::Store> store, int rank, int size, c10::intrusive_ptr<Options> options)
    : c10d::Backend(rank, size),
      options_(std::move(options)),
      group_(Group::join(std::move(store), rank, size, options_->timeout, options_->settings,
                         Names::of_process_group(options_->group_name, options_->global_ranks_in_group, size))) {
  init();
}

// PyTorch asks without naming a device. On a GPU, batch_isend_irecv must coalesce. On the CPU it need not, and programs
// count on a work for each transfer, as Gloo gives.
bool Backend::supportsCoalescing() const { return uses_gpu(); }

c10::intrusive_ptr<Work> Backend::start(Batch batch, Launch launch) {
  // PyTorch gives a group its description after making it, and tells nobody.
  if (!described_ && !described_.exchange(true) && Names::is_telling(getGroupDesc())) group_->set_name(getGroupDesc());
  if (timed_ && batch.device && !batch.device->is_cpu() && !is_capturing()) launch.timed = launch.always_work = true;
  auto entry = FlightLog::capacity ? flight_log_.add(*this, batch, launch) : nullptr;
  auto work = at::hasCallbacks() ? launch_profiled(*this, *group_, std::move(batch), launch)
                                 : group_->launch(std::move(batch), launch);
  if (entry) entry->launched(work);
  if (launch.timed && onCompletionHook_) report_completion(work);
  return work;
}

void Backend::registerOnCompletionHook(std::function<void(std::shared_ptr<c10d::WorkInfo>)>&& hook) {
  if (onCompletionHook_) refuse("the group has a completion hook already; register one that calls both");
  onCompletionHook_ = std::move(hook);
  timed_ = true;
}

// Calls may be seen to end in any order, so each report waits for the one before.
void Backend::report_completion(const c10::intrusive_ptr<Work>& work) {
  using Clock = std::chrono::steady_clock;
  auto report = [hook = onCompletionHook_, work, began = Clock::now()](Future& ended) {
    if (ended.hasError()) return c10::IValue();
    std::chrono::duration<float> active = std::chrono::duration<float, std::milli>(work->getDuration());
    hook(std::make_shared<c10d::WorkInfo>(work->retrieveOpType(), work->getSequencenumber(), began, Clock::now(),
                                          active));
    return c10::IValue();
  };
  auto ending = work->ending();
  auto reported = c10::make_intrusive<Future>(c10::NoneType::get());
  auto take_turn = [report, ending, reported](Future&) {
    ending->then(report, c10::NoneType::get())->addCallback([reported](Future&) { reported->markCompleted(); });
  };
  std::unique_lock lock(reporting_);
  auto earlier = std::exchange(latest_report_, reported);
  lock.unlock();
  (earlier ? earlier : ending)->addCallback(std::move(take_turn));
}

void Backend::waitForPendingWorks() {
  WithoutGil released;
  std::unique_lock lock(reporting_);
  auto latest = latest_report_;
  lock.unlock();
  if (latest) latest->wait();
}

double Backend::end_estimate() {
  std::chrono::duration<double, std::micro> predicted;
  coalescing_.end([&](Batch batch) {
    predicted = group_->estimate(std::move(batch));
    return group_->launch(group_->batch(), {});
  });
  return predicted.count();
}

Backend::Result Backend::endCoalescing() {
  return coalescing_.end([&](Batch batch) {
    return start(std::move(batch), {true, {}, std::nullopt, OpType::COALESCED, "shoal:coalesced"});
  });
}

Backend::Result Backend::allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) {
  if (!tensors.empty() && tensors[0].is_sparse()) return allreduce_sparse(tensors, options);
  return issue(launch_of(options, OpType::ALLREDUCE, "shoal:all_reduce"),
               [&](Batch& batch) { batch.all_reduce(only(tensors), reduction_of(options.reduceOp)); });
}

Backend::Result Backend::allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& options) {
  Tensor& tensor = only(tensors);
  if (!tensor.is_sparse()) refuse("the tensor's layout is ", tensor.layout(), "; pass a dense or a COO tensor");
  Batch sum = group_->batch();
  sum.results.push_back(tensor);
  Launch launch = launch_of(options, OpType::_ALLREDUCE_SPARSE, "shoal:sparse_all_reduce");
  c10::intrusive_ptr<Work> work = c10::make_intrusive<Work>(std::move(sum), rank_, launch, group_->collectives() + 1);
  all_reduce_sparse(*group_, tensor, reduction_of(options.reduceOp), options.timeout);
  work->end_record();
  return tensor.is_cpu() ? work : group_->on_current_stream(std::move(work->batch()));
}

Backend::Result Backend::allreduce_coalesced(Tensors& tensors, const c10d::AllreduceCoalescedOptions& options) {
  return issue(launch_of(options, OpType::ALLREDUCE_COALESCED, "shoal:all_reduce"), [&](Batch& batch) {
    Reduction reduction = reduction_of(options.reduceOp);
    for (const auto& tensor : tensors) batch.all_reduce(tensor, reduction);
  });
}

Backend::Result Backend::average(const Tensor& tensor, int compression) {
  Batch batch = group_->batch();
  batch.compression = compression;
  batch.all_reduce(tensor, {SHOAL_AVG});
  return start(std::move(batch), {true, {}, std::nullopt, OpType::ALLREDUCE, "shoal:all_reduce"});
}

Backend::Result Backend::reduce(Tensors& tensors, const c10d::ReduceOptions& options) {
  return issue(launch_of(options, OpType::REDUCE, "shoal:reduce"),
               [&](Batch& batch) { batch.reduce(only(tensors), options.rootRank, reduction_of(options.reduceOp)); });
}

Backend::Result Backend::broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) {
  return issue(launch_of(options, OpType::BROADCAST, "shoal:broadcast"),
               [&](Batch& batch) { batch.broadcast(only(tensors), options.rootRank); });
}

Backend::Result Backend::allgather(Lists& outputs, Tensors& inputs, const c10d::AllgatherOptions& options) {
  return issue(launch_of(options, OpType::ALLGATHER, "shoal:all_gather"),
               [&](Batch& batch) { batch.all_gather(only(outputs), only(inputs)); });
}

Backend::Result Backend::allgather_coalesced(Lists& outputs, Tensors& inputs, const c10d::AllgatherOptions& options) {
  return issue(launch_of(options, OpType::ALLGATHER_COALESCED, "shoal:all_gather"), [&](Batch& batch) {
    for (const auto& of_rank : outputs) check_pairs(of_rank, inputs);
    for (size_t i = 0; i < inputs.size(); i++) {
      Tensors parts;
      for (const auto& of_rank : outputs) parts.push_back(of_rank[i]);
      batch.all_gather(parts, inputs[i]);
    }
  });
}

Backend::Result Backend::_allgather_base(Tensor& output, Tensor& input, const c10d::AllgatherOptions& options) {
  return issue(launch_of(options, OpType::_ALLGATHER_BASE, "shoal:_all_gather_base"),
               [&](Batch& batch) { batch.all_gather_single(output, input); });
}

Backend::Result Backend::allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                         const c10d::AllgatherOptions& options) {
  return issue(launch_of(options, OpType::COALESCED, "shoal:all_gather_into_tensor_coalesced"), [&](Batch& batch) {
    check_pairs(outputs, inputs);
    for (size_t i = 0; i < inputs.size(); i++) batch.all_gather_single(outputs[i], inputs[i]);
  });
}

Backend::Result Backend::reduce_scatter(Tensors& outputs, Lists& inputs, const c10d::ReduceScatterOptions& options) {
  return issue(launch_of(options, OpType::REDUCE_SCATTER, "shoal:reduce_scatter"), [&](Batch& batch) {
    batch.reduce_scatter(only(outputs), only(inputs), reduction_of(options.reduceOp));
  });
}

Backend::Result Backend::_reduce_scatter_base(Tensor& output, Tensor& input,
                                              const c10d::ReduceScatterOptions& options) {
  return issue(launch_of(options, OpType::_REDUCE_SCATTER_BASE, "shoal:_reduce_scatter_base"),
               [&](Batch& batch) { batch.reduce_scatter_single(output, input, reduction_of(options.reduceOp)); });
}

Backend::Result Backend::reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                         const c10d::ReduceScatterOptions& options) {
  return issue(launch_of(options, OpType::COALESCED, "shoal:reduce_scatter_tensor_coalesced"), [&](Batch& batch) {
    check_pairs(outputs, inputs);
    Reduction reduction = reduction_of(options.reduceOp);
    for (size_t i = 0; i < inputs.size(); i++) batch.reduce_scatter_single(outputs[i], inputs[i], reduction);
  });
}

Backend::Result Backend::gather(Lists& outputs, Tensors& inputs, const c10d::GatherOptions& options) {
  return issue(launch_of(options, OpType::GATHER, "shoal:gather"),
               [&](Batch& batch) { batch.gather(only(outputs), only(inputs), options.rootRank); });
}

Backend::Result Backend::gather_single(Tensor& output, Tensor& input, const c10d::GatherOptions& options) {
  return issue(launch_of(options, OpType::GATHER, "shoal:gather"),
               [&](Batch& batch) { batch.gather_single(output, input, options.rootRank); });
}

Backend::Result Backend::gather_into_tensor(Tensor& output, Tensor& input, const c10d::GatherOptions& options) {
  return gather_single(output, input, options);
}

Backend::Result Backend::scatter(Tensors& outputs, Lists& inputs, const c10d::ScatterOptions& options) {
  return issue(launch_of(options, OpType::SCATTER, "shoal:scatter"),
               [&](Batch& batch) { batch.scatter(only(outputs), only(inputs), options.rootRank); });
}

Backend::Result Backend::alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& options) {
  return issue(launch_of(options, OpType::ALLTOALL, "shoal:all_to_all"),
               [&](Batch& batch) { batch.all_to_all(outputs, inputs); });
}

Backend::Result Backend::alltoall_base(Tensor& output, Tensor& input, std::vector<int64_t>& output_rows,
                                       std::vector<int64_t>& input_rows, const c10d::AllToAllOptions& options) {
  return issue(launch_of(options, OpType::ALLTOALL_BASE, "shoal:all_to_all"),
               [&](Batch& batch) { batch.all_to_all_single(output, input, output_rows, input_rows); });
}

Backend::Result Backend::send(Tensors& tensors, int peer, int tag) {
  return issue({true, {}, peer, OpType::SEND, "shoal:send"},
               [&](Batch& batch) { batch.send(only(tensors), peer, tag); });
}

Backend::Result Backend::recv(Tensors& tensors, int peer, int tag) {
  return issue({true, {}, peer, OpType::RECV, "shoal:recv"}, [&](Batch& batch) {
    if (peer < 0) refuse("there is no rank ", peer, "; ranks run from 0 to ", size_ - 1);
    batch.recv(only(tensors), peer, tag);
  });
}

Backend::Result Backend::recvAnysource(Tensors& tensors, int tag) {
  return issue({true, {}, std::nullopt, OpType::RECVANYSOURCE, "shoal:recvAnySource"},
               [&](Batch& batch) { batch.recv(only(tensors), SHOAL_ANY_RANK, tag); });
}

// Takes the settings from Shoal's own options, and otherwise from this group.
c10::intrusive_ptr<Backend::Options> Backend::inherit(const c10::intrusive_ptr<c10d::Backend::Options>& given) const {
  auto* own = dynamic_cast<const Options*>(given.get());
  auto options = c10::make_intrusive<Options>(own ? own->settings : options_->settings);
  options->timeout = given ? given->timeout : group_->timeout();
  if (given) options->group_name = given->group_name;
  return options;
}

// Only its members make it, and they need nothing of this group's communicators, which may have failed.
c10::intrusive_ptr<Backend> Backend::offspring(c10::intrusive_ptr<c10d::Store> store, const std::vector<int>& ranks,
                                               c10::intrusive_ptr<Options> options) {
  auto own = std::find(ranks.begin(), ranks.end(), rank_);
  if (own == ranks.end()) return nullptr;
  const auto& global = options_->global_ranks_in_group;
  for (int rank : ranks) {
    if (rank < 0 || rank >= size_ || std::count(ranks.begin(), ranks.end(), rank) > 1) {
      refuse("the new group's ranks are ", c10::Join(", ", ranks), "; name ranks from 0 to ", size_ - 1, ", each once");
    }
    options->global_ranks_in_group.push_back(global.empty() ? rank : global[rank]);
  }
  std::string prefix = c10::str("shoal/", c10::get_hash(ranks), "/", ++offspring_counts_[ranks]);
  auto child = c10::make_intrusive<Backend>(c10::make_intrusive<c10d::PrefixStore>(prefix, std::move(store)),
                                            own - ranks.begin(), ranks.size(), std::move(options));
  if (eager_device_) child->eagerConnectSingleDevice(*eager_device_);
  return child;
}

// PyTorch asks once for each device, and one child serves both.
c10::intrusive_ptr<c10d::Backend> Backend::split(const c10::intrusive_ptr<c10d::Store>& store,
                                                 const std::vector<int>& ranks,
                                                 const c10::intrusive_ptr<c10d::Backend::Options>& options) {
  if (auto latest = split_.lock(); latest && store.get() == split_store_) return latest;
  c10::intrusive_ptr<c10d::Backend> child = offspring(store, ranks, inherit(options));
  split_ = child, split_store_ = store.get();
  return child;
}

c10::intrusive_ptr<c10d::Backend> Backend::merge(const c10::intrusive_ptr<c10d::Store>& store,
                                                 const c10::intrusive_ptr<c10d::Backend::Options>& options,
                                                 const int& rank, const int& size) {
  return c10::make_intrusive<Backend>(store, rank, size, inherit(options));
}

c10::intrusive_ptr<c10d::Backend> Backend::shrink(const std::vector<int64_t>& excluded, int flags,
                                                  const c10::intrusive_ptr<c10d::Backend::Options>& given) {
  std::vector<int> ranks;
  for (int rank = 0; rank < size_; rank++) {
    if (std::find(excluded.begin(), excluded.end(), rank) == excluded.end()) ranks.push_back(rank);
  }
  if (std::count(excluded.begin(), excluded.end(), rank_)) refuse("rank ", rank_, " is excluded, and must not shrink");
  if (flags & kShrinkAbort) group_->abort();
  auto options = inherit(given);
  options->timeout = group_->timeout();
  return offspring(group_->store, ranks, std::move(options));
}

void Backend::eagerConnectSingleDevice(at::Device device) {
  group_->connect(device);
  eager_device_ = device;
}

void Backend::setGroupUid(const std::string& name) {
  c10d::Backend::setGroupUid(name);
  flight_recording.begin();
}

void Backend::abort() {
  flight_recording.end();
  group_->abort();
}

void Backend::shutdown() {
  flight_recording.end();
  group_->close();
  coalescing_.require_ended("destroying the group");
}

void Backend::setTimeout(Timeout timeout) {
  options_->timeout = timeout;
  group_->set_timeout(timeout);
}

std::unordered_map<std::string, uint64_t> Backend::getMemoryStats() {
  auto [suspendable, persistent, suspended] = group_->gpu_memory();
  return {
      {"suspend", suspendable}, {"suspended", suspended}, {"persist", persistent}, {"total", suspendable + persistent}};
}

c10d::ErrorType Backend::getError() {
  try {
    group_->check();
  } catch (const Error& error) {
    if (error.status != SHOAL_CLOSED) {
      return error.status == SHOAL_TIMEOUT ? c10d::ErrorType::TIMEOUT : c10d::ErrorType::COMM_ERROR;
    }
  }
  return c10d::ErrorType::SUCCESS;
}

}  // namespace shoal
