// The translation layer's work, as Torchcomms wants it.
#ifndef SHOAL_TORCHCOMMS_WORK_H
#define SHOAL_TORCHCOMMS_WORK_H

#include <comms/torchcomms/TorchWork.hpp>
#include <functional>
#include <mutex>

#include "../torch/work.h"

namespace shoal::torchcomms {

using WorkPointer = c10::intrusive_ptr<torch::comms::TorchWork>;

// Torchcomms reads a work's status without asking the backend, so it is published here when the calls end: by wait,
// or by the thread that completes futures, whichever comes first.
class Work : public torch::comms::TorchWork {
 public:
  using OnFailure = std::function<void(const Error&)>;

  struct Timeouts {
    Timeout own, fallback;  // the call's, if it has one, and the communicator's
  };

  // For calls that have not ended yet.
  static WorkPointer follow(c10::intrusive_ptr<shoal::Work> calls, Timeouts timeouts, OnFailure on_failure);
  Work(c10::intrusive_ptr<shoal::Work> calls, Timeouts timeouts, OnFailure on_failure);

  // On a GPU only the current stream waits.
  void wait() override;
  void waitBlocking() override;
  // Torchcomms 0.3 does not declare it.
  void hostSynchronize() {
    if (ending_) waitBlocking();
  }
  Timeout getTimeout() const override { return timeouts_.own > kNoTimeout ? timeouts_.own : timeouts_.fallback; }

 protected:
  // Torchcomms calls it at once for a GPU's calls, with the future that torch.distributed hands out.
  void markCompleted(c10::intrusive_ptr<Future> future, std::vector<at::Tensor> outputs) override;

 private:
  void await(bool on_host);
  // Only the first outcome counts, and is returned.
  std::exception_ptr publish(const std::exception_ptr& failure);

  const c10::intrusive_ptr<shoal::Work> calls_;
  StreamWork* const on_gpu_;
  const Timeouts timeouts_;
  const OnFailure on_failure_;
  c10::intrusive_ptr<Future> ending_;  // null for calls in a graph
  std::recursive_mutex publishing_;    // a hook may wait for its own work
  bool published_ = false;
  std::exception_ptr failure_;
};

}  // namespace shoal::torchcomms

#endif
