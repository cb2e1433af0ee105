// One communicator of Torchcomms. backend.cc has its life, collectives.cc its calls, and window.cc its windows.
#ifndef SHOAL_TORCHCOMMS_BACKEND_H
#define SHOAL_TORCHCOMMS_BACKEND_H

#include <comms/torchcomms/TorchCommBackend.hpp>

#include "hints.h"
#include "registrations.h"
#include "rendezvous.h"
#include "work.h"

namespace shoal::torchcomms {

namespace tc = torch::comms;

// Torchcomms calls it without the GIL, and from one thread at a time. Only abort and isAborted may come from others.
class Backend : public tc::TorchCommBackend, public std::enable_shared_from_this<Backend> {
 public:
  using Tensor = at::Tensor;
  using Tensors = std::vector<at::Tensor>;

  // The name is "shoal", or that of the backend that Shoal replaces.
  Backend(std::string backend_name, std::string version)
      : backend_name_(std::move(backend_name)), version_(std::move(version)) {}
  ~Backend() override;

  void init(at::Device device, const std::string& name, const tc::CommOptions& options) override;
  std::shared_ptr<tc::TorchCommBackend> split(const std::vector<int>& ranks, const std::string& name,
                                              const tc::CommOptions& options) override;
  void finalize() override;

  int getRank() const override { return latest_group()->rank; }
  int getSize() const override { return latest_group()->size; }
  std::string_view getBackendName() const override { return backend_name_; }
  std::string_view getBackendVersion() const override { return version_; }
  std::string_view getCommName() const override { return name_; }
  const tc::CommOptions& getOptions() const override { return options_; }
  const at::Device& getDevice() const override { return device_; }

  // Torchcomms 0.3 does not declare these three.
  bool supportsWindow() const { return true; }
  void setTimeout(Timeout timeout);
  void setHints(Hints hints);

  bool isAbortSupported() const override { return true; }
  bool isAborted() const override;
  void abort() override;
  bool supportsReconfigure() const override { return true; }
  bool isInitialized() const override;
  std::string getInitHandle() const override;
  WorkPointer reconfigure(const tc::ReconfigureOptions& options) override;

  void tensor_register(const Tensor& tensor) override { registrations_.add(*group(), tensor); }
  void tensor_deregister(const Tensor& tensor) override;
  std::shared_ptr<tc::TorchCommWindow> new_window(const std::optional<Tensor>& tensor) override;

  WorkPointer send(const Tensor& tensor, int peer, bool async_op, const tc::SendOptions& options) override;
  WorkPointer recv(Tensor& tensor, int peer, bool async_op, const tc::RecvOptions& options) override;
  WorkPointer batch_op_issue(const std::vector<tc::BatchSendRecv::P2POp>& ops, bool async_op,
                             const tc::BatchP2POptions& options) override;
  WorkPointer broadcast(Tensor& tensor, int root, bool async_op, const tc::BroadcastOptions& options) override;
  WorkPointer all_reduce(Tensor& tensor, const tc::ReduceOp& op, bool async_op,
                         const tc::AllReduceOptions& options) override;
  WorkPointer reduce(const Tensor& tensor, int root, const tc::ReduceOp& op, bool async_op,
                     const tc::ReduceOptions& options) override;
  WorkPointer all_gather(const Tensors& outputs, const Tensor& input, bool async_op,
                         const tc::AllGatherOptions& options) override;
  WorkPointer all_gather_v(const Tensors& outputs, const Tensor& input, bool async_op,
                           const tc::AllGatherOptions& options) override;
  WorkPointer all_gather_single(Tensor& output, const Tensor& input, bool async_op,
                                const tc::AllGatherSingleOptions& options) override;
  WorkPointer reduce_scatter(Tensor& output, const Tensors& inputs, const tc::ReduceOp& op, bool async_op,
                             const tc::ReduceScatterOptions& options) override;
  WorkPointer reduce_scatter_v(Tensor& output, const Tensors& inputs, const tc::ReduceOp& op, bool async_op,
                               const tc::ReduceScatterOptions& options) override;
  WorkPointer reduce_scatter_single(Tensor& output, const Tensor& input, const tc::ReduceOp& op, bool async_op,
                                    const tc::ReduceScatterSingleOptions& options) override;
  WorkPointer all_to_all(const Tensors& outputs, const Tensors& inputs, bool async_op,
                         const tc::AllToAllOptions& options) override;
  WorkPointer all_to_all_single(Tensor& output, const Tensor& input, bool async_op,
                                const tc::AllToAllSingleOptions& options) override;
  WorkPointer all_to_all_v_single(Tensor& output, const Tensor& input, const std::vector<uint64_t>& output_rows,
                                  const std::vector<uint64_t>& input_rows, bool async_op,
                                  const tc::AllToAllvSingleOptions& options) override;
  // Only NCCLX has it, so programs reach it through get_backend_impl.
  WorkPointer device_alltoallv_single(const Tensor& output, const Tensor& input, const Tensor& output_rows,
                                      const Tensor& input_rows, bool async_op);
  WorkPointer scatter(Tensor& output, const Tensors& inputs, int root, bool async_op,
                      const tc::ScatterOptions& options) override;
  WorkPointer gather(const Tensors& outputs, const Tensor& input, int root, bool async_op,
                     const tc::GatherOptions& options) override;
  WorkPointer gather_single(Tensor& output, const Tensor& input, int root, bool async_op,
                            const tc::GatherSingleOptions& options) override;
  WorkPointer barrier(bool async_op, const tc::BarrierOptions& options) override;

  AllGatherPHandle all_gather_p_init(Tensor& output, const tc::AllGatherPInitOptions& options) override;
  WorkPointer all_gather_p_exec(AllGatherPHandle handle, const Tensor& input, bool async_op,
                                const tc::AllGatherPExecOptions& options) override;
  void all_gather_p_free(AllGatherPHandle handle) override;

 private:
  class Window;
  enum class State { kAwaitingMembers, kOpen, kAborted, kFinalized };

  void configure(at::Device device, const std::string& name, const tc::CommOptions& options);
  void join(const Membership& membership, Timeout timeout);
  void leave();
  // Throws unless calls may be made.
  std::shared_ptr<Group> group() const;
  // The same group, even once it has ended.
  std::shared_ptr<Group> latest_group() const;
  void note_failure(const Error& error);

  // Starts the calls that `add` puts in a batch.
  template <typename Options, typename Add>
  WorkPointer issue(const char* title, bool async_op, const Options& options, Add add, std::optional<int> peer = {});
  WorkPointer start(Group& group, Batch batch, Launch launch);
  const Tensor& persistent_output(AllGatherPHandle handle) const;

  const std::string backend_name_, version_;
  std::string name_;
  tc::CommOptions options_;
  at::Device device_ = at::kCPU;
  bool connects_at_once_ = false;
  int compression_ = SHOAL_COMPRESS_DEFAULT;  // from setHints
  std::optional<InitHandle> init_handle_;
  Registrations registrations_;
  std::map<uintptr_t, Tensor> persistent_outputs_;
  uintptr_t last_persistent_handle_ = 0;

  std::atomic<State> state_ = State::kAwaitingMembers;
  std::atomic<bool> has_run_abort_hooks_ = false;
  mutable std::mutex mutex_;  // guards group_, which reconfigure replaces
  std::shared_ptr<Group> group_;
};

}  // namespace shoal::torchcomms

#endif
