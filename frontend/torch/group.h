// A group's communicators, and how a batch starts on them.
#ifndef SHOAL_TORCH_GROUP_H
#define SHOAL_TORCH_GROUP_H

#include <c10/util/FunctionRef.h>

#include <atomic>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include <vector>

#include "names.h"
#include "work.h"

namespace shoal {

// The host's communicator is made at once. A GPU's waits for the first tensor, which tells the device.
// Any thread may call any method, without the GIL.
class Group {
 public:
  // "SHOAL_NAME=value", for settings that the environment does not give.
  using Settings = std::vector<std::string>;

  // Every rank makes it, on a store whose keys no other live group uses.
  static std::shared_ptr<Group> join(c10::intrusive_ptr<c10d::Store> store, int rank, int size, Timeout timeout,
                                     Settings settings, Names names);
  // Closes or aborts the groups that are still open.
  static void end_all(bool abort);
  ~Group();

  Batch batch() const { return {rank, size}; }
  // The host waits for a synchronous batch on the CPU, and on a GPU it is queued on the current stream. Either may
  // return no work, as with NCCL. An asynchronous one on a GPU goes on the group's own stream.
  c10::intrusive_ptr<Work> launch(Batch batch, const Launch& launch);
  // What the cost model predicts for a batch, which is not made.
  std::chrono::nanoseconds estimate(Batch batch);
  // Work for results that are already queued on the current stream of the group's GPU.
  c10::intrusive_ptr<Work> on_current_stream(Batch results);
  // Waits on the host for the whole group's kernels, and for the current stream if the group has a GPU.
  void wait_for_gpu(Timeout timeout);

  // Makes the GPU's communicator now. Every rank must, and it then serves lone sends and receives too.
  void connect(c10::Device device);
  // After a barrier, NCCL lets some ranks batch transfers without the rest. From now on, such a batch connects just its
  // pairs if the group is not connected.
  void allow_partial_batches() { partial_batches_ = true; }
  // Whether the whole group's communicator on the GPU has been made.
  bool is_connected() const;
  // The communicator of the whole group, for the core's other functions. A GPU's first use connects it.
  shoal_comm communicator(c10::Device device);
  // Lets a function make calls on that communicator, and on a GPU on the current stream.
  void use(c10::Device device, c10::function_ref<void(Communicator&, void* stream)> make_calls);
  std::optional<c10::Device> device() const;

  // Every rank calls it for a new window. It gives a counter for the window's signals that no rank's other windows
  // have, while there is one. It takes them in turn, so that signals which nobody took are not soon met again.
  int take_counter();
  void release_counter(int counter);

  void set_name(const std::string& name);
  Timeout timeout() const { return timeout_; }
  void set_timeout(Timeout timeout);
  // Lengthens the timeout until the next call has ended.
  void extend_timeout(Timeout extra);
  // Counts the batches that are not just sends and receives.
  uint64_t collectives() const { return collectives_; }
  // Throws the failure of any of the communicators.
  void check();

  // Every rank calls these two. The first frees the queues of its GPU, and calls on that are refused until the second.
  void suspend();
  void resume();
  shoal_gpu_memory_use gpu_memory() const;

  // Fails the group on all ranks, and closes it.
  void abort();
  // Lets calls end, except receives. Throws a GPU's failure that no later call had the chance to report.
  void close();

  const c10::intrusive_ptr<c10d::Store> store;
  const int rank, size;
  const Settings settings;

 private:
  // Its kernels run in order, so the latest call's stream stands for them all.
  struct GpuCommunicator : Communicator {
    GpuCommunicator(int peer, c10::Stream side) : peer(peer), side(side), latest(side.native_handle()) {}
    const int peer;
    const c10::Stream side;  // for asynchronous calls
    std::atomic<void*> latest;
  };
  struct Extension {
    Timeout extra;
    c10::intrusive_ptr<Work> until;
  };
  // Sends and receives as the communicators of their pairs see them.
  struct ByPairs {
    c10::SmallVector<std::shared_ptr<GpuCommunicator>, 1> gpus;  // one for each call
    c10::SmallVector<shoal_call, 1> calls;
  };
  using Started = std::deque<c10::intrusive_ptr<HostWork>>;
  static constexpr int kWholeGroup = -1;

  Group(c10::intrusive_ptr<c10d::Store> store, int rank, int size, Timeout timeout, Settings settings, Names names);
  shoal_comm join_communicator(const std::string& name, int own_rank, int ranks, int ordinal, const Names& names) const;
  Names names() const;
  std::shared_ptr<GpuCommunicator> gpu_communicator(c10::Device device, int peer);
  std::vector<std::shared_ptr<GpuCommunicator>> gpu_communicators() const;
  std::vector<std::shared_ptr<Communicator>> communicators() const;
  bool needs_work(const Launch& launch) const;
  c10::intrusive_ptr<Work> launch_on_host(Batch& batch, const Launch& launch, uint64_t sequence);
  c10::intrusive_ptr<Work> launch_on_gpu(Batch& batch, const Launch& launch, uint64_t sequence);
  ByPairs by_pairs(const Batch& batch, const Launch& launch);
  void reap();
  void review_extensions(const c10::intrusive_ptr<Work>& latest);
  void apply_timeout();

  const std::shared_ptr<Communicator> host_ = std::make_shared<Communicator>();
  std::atomic<Timeout> timeout_;
  std::atomic<uint64_t> collectives_ = 0;
  std::atomic<bool> pairs_apart_ = true, partial_batches_ = false;
  std::atomic<bool> closed_ = false, has_started_ = false, has_extensions_ = false;

  std::mutex joining_;
  mutable std::mutex mutex_;  // guards what follows, and is never held during a wait or while a tensor is freed
  std::optional<c10::Device> device_;
  Names names_;
  std::map<int, std::shared_ptr<GpuCommunicator>> gpus_;  // a pair's is under the peer
  // The tensors of started work must stay alive even if the program drops it.
  Started started_collectives_, started_transfers_;
  std::vector<Extension> extensions_;
  std::array<int32_t, SHOAL_COUNTERS> counter_uses_{};
  size_t next_counter_ = 0;
};

}  // namespace shoal

#endif
