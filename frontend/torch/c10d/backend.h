// The torch.distributed backend. One object serves a group's CPU and GPU tensors.
#ifndef SHOAL_TORCH_C10D_BACKEND_H
#define SHOAL_TORCH_C10D_BACKEND_H

#include <torch/version.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "../group.h"
#include "coalescing.h"
#include "flight_log.h"
#include "flight_recording.h"
#include "profiling.h"

#define SHOAL_TORCH_SINCE(major, minor) (TORCH_VERSION_MAJOR * 100 + TORCH_VERSION_MINOR >= (major) * 100 + (minor))

namespace shoal {

template <typename Options>
Launch launch_of(const Options& options, c10d::OpType type, const char* title) {
  return {options.asyncOp, options.timeout, std::nullopt, type, title};
}

// Where PyTorch has two names for a method, the later calls the earlier, which every version has.
class Backend final : public c10d::Backend {
 public:
  using Tensor = at::Tensor;
  using Tensors = std::vector<at::Tensor>;
  using Lists = std::vector<Tensors>;
  using Result = c10::intrusive_ptr<c10d::Work>;

  struct Options : c10d::Backend::Options {
    explicit Options(Group::Settings settings) : c10d::Backend::Options("shoal"), settings(std::move(settings)) {}
#if SHOAL_TORCH_SINCE(2, 14)
    c10::intrusive_ptr<c10d::Backend::Options> clone() const override { return c10::make_intrusive<Options>(*this); }
#endif
    Group::Settings settings;
  };

  Backend(c10::intrusive_ptr<c10d::Store> store, int rank, int size, c10::intrusive_ptr<Options> options);

  const std::string getBackendName() const override { return "shoal"; }
  c10::intrusive_ptr<c10d::Backend::Options> getBackendOptions() override { return options_; }
  bool supportsSplitting() const override { return true; }
  bool supportsShrinking() const override { return true; }
  bool supportsTimeEstimation() const override { return true; }
  bool supportsCoalescing() const override;

  Result allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override;
  Result allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& options) override;
  Result allreduce_coalesced(Tensors& tensors, const c10d::AllreduceCoalescedOptions& options) override;
  Result reduce(Tensors& tensors, const c10d::ReduceOptions& options) override;
  Result broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override;
  Result allgather(Lists& outputs, Tensors& inputs, const c10d::AllgatherOptions& options) override;
  Result allgather_coalesced(Lists& outputs, Tensors& inputs, const c10d::AllgatherOptions& options) override;
  Result _allgather_base(Tensor& output, Tensor& input, const c10d::AllgatherOptions& options) override;
  Result allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                         const c10d::AllgatherOptions& options) override;
  Result reduce_scatter(Tensors& outputs, Lists& inputs, const c10d::ReduceScatterOptions& options) override;
  Result _reduce_scatter_base(Tensor& output, Tensor& input, const c10d::ReduceScatterOptions& options) override;
  Result reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                         const c10d::ReduceScatterOptions& options) override;
  Result gather(Lists& outputs, Tensors& inputs, const c10d::GatherOptions& options) override;
  Result scatter(Tensors& outputs, Lists& inputs, const c10d::ScatterOptions& options) override;
  Result alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& options) override;
  Result alltoall_base(Tensor& output, Tensor& input, std::vector<int64_t>& output_rows,
                       std::vector<int64_t>& input_rows, const c10d::AllToAllOptions& options) override;
  Result send(Tensors& tensors, int peer, int tag) override;
  Result recv(Tensors& tensors, int peer, int tag) override;
  Result recvAnysource(Tensors& tensors, int tag) override;
  Result barrier(const c10d::BarrierOptions& options) override;
  void monitoredBarrier(const c10d::BarrierOptions& options, bool name_all) override;
  // Only some versions of PyTorch have these.
  Result gather_single(Tensor& output, Tensor& input, const c10d::GatherOptions& options);
  Result gather_into_tensor(Tensor& output, Tensor& input, const c10d::GatherOptions& options);
  void addEphemeralTimeout(const Timeout& extra) { group_->extend_timeout(extra); }
  void suspend() { group_->suspend(); }
  void resume() { group_->resume(); }
  std::unordered_map<std::string, uint64_t> getMemoryStats();
  void setSequenceNumberForGroup() {}  // every rank counts from 0

#ifdef C10D_BACKEND_HAS_WINDOW
  bool supportsWindow() const override { return true; }
  c10::intrusive_ptr<c10d::Window> new_window(const std::optional<Tensor>& tensor) override;
#endif

  // An asynchronous average that is compressed whatever the group's settings say.
  Result average(const Tensor& tensor, int compression);
  // A sum on the current stream that leaves its input as it is.
  void sum_into(const Tensor& output, const Tensor& input);
  // Also on the current stream.
  void all_reduce_rms_norm(const Tensor& x, const std::optional<Tensor>& residual, const Tensor& weight, double epsilon,
                           bool offset_weight, const std::optional<Tensor>& scale, const Tensor& out,
                           const Tensor& residual_out, const std::optional<Tensor>& scale_out);
  // Lets the peers map a GPU tensor's memory, and keeps the tensor for as long as the backend lives.
  void register_tensor(const Tensor& tensor);

  void startCoalescing() override { coalescing_.start(group_->batch()); }
  Result endCoalescing() override;
  // Ends coalescing without making the calls, and returns the microseconds that they are predicted to take.
  double end_estimate();

  // As with NCCL, these three concern calls on a GPU.
  void enableCollectivesTiming() override { timed_ = true; }
  void registerOnCompletionHook(std::function<void(std::shared_ptr<c10d::WorkInfo>)>&& hook) override;
  void waitForPendingWorks() override;

  c10::intrusive_ptr<c10d::Backend> split(const c10::intrusive_ptr<c10d::Store>& store, const std::vector<int>& ranks,
                                          const c10::intrusive_ptr<c10d::Backend::Options>& options) override;
  c10::intrusive_ptr<c10d::Backend> merge(const c10::intrusive_ptr<c10d::Store>& store,
                                          const c10::intrusive_ptr<c10d::Backend::Options>& options, const int& rank,
                                          const int& size) override;
  c10::intrusive_ptr<c10d::Backend> shrink(const std::vector<int64_t>& excluded, int flags,
                                           const c10::intrusive_ptr<c10d::Backend::Options>& options) override;
  void eagerConnectSingleDevice(at::Device device) override;

  void setTimeout(Timeout timeout) override;
  uint64_t getSequenceNumberForGroup() override { return group_->collectives(); }
  c10d::ErrorType getError() override;
  void setGroupUid(const std::string& name) override;
  void abort() override;
  void shutdown() override;

  const std::shared_ptr<Group>& group() const { return group_; }

  FlightRecording flight_recording;
  bool replaces_gloo = false;  // whose barriers leave the GPU alone

 private:
  class Window;

  // Has `add` fill a batch, and starts that, or holds it back while this thread coalesces.
  template <typename Add>
  Result issue(const Launch& launch, Add add) {
    if (coalescing_.holds_calls()) return coalescing_.hold(add);
    Batch batch = group_->batch();
    add(batch);
    return start(std::move(batch), launch);
  }
  c10::intrusive_ptr<Work> start(Batch batch, Launch launch);
  std::optional<c10::Device> gpu_for_barrier(const c10d::BarrierOptions& options) const;
  bool serves_gpu() const;
  void report_completion(const c10::intrusive_ptr<Work>& work);
  c10::intrusive_ptr<Backend> offspring(c10::intrusive_ptr<c10d::Store> store, const std::vector<int>& ranks,
                                        c10::intrusive_ptr<Options> options);
  c10::intrusive_ptr<Options> inherit(const c10::intrusive_ptr<c10d::Backend::Options>& given) const;

  Tensors registered_;  // first, so that they outlive the group
  const c10::intrusive_ptr<Options> options_;
  const std::shared_ptr<Group> group_;
  Coalescing coalescing_;
  FlightLog flight_log_;
  std::atomic<bool> timed_ = false, described_ = false;
  std::mutex reporting_;
  c10::intrusive_ptr<Future> latest_report_;
  std::map<std::vector<int>, int> offspring_counts_;  // by their ranks
  std::optional<c10::Device> eager_device_;
  // The latest split, and the store that it was given.
  c10::weak_intrusive_ptr<c10d::Backend> split_{c10::intrusive_ptr<c10d::Backend>()};
  const c10d::Store* split_store_ = nullptr;
};

}  // namespace shoal

#endif
