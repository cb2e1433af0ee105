#include "work.h"

#include <c10/core/StreamGuard.h>

#include <thread>

namespace shoal::torchcomms {
namespace {

// Torchcomms adds its hooks to a work just after the backend has returned it, and takes no lock for that. So another
// thread leaves a new work alone for this long. A wait does not.
constexpr std::chrono::milliseconds kTimeForHooks{1};

}  // namespace

Work::Work(c10::intrusive_ptr<shoal::Work> calls, Timeouts timeouts, OnFailure on_failure)
    : calls_(std::move(calls)),
      on_gpu_(dynamic_cast<StreamWork*>(calls_.get())),
      timeouts_(timeouts),
      on_failure_(std::move(on_failure)) {
  setStatus(WorkStatus::INPROGRESS);
}

WorkPointer Work::follow(c10::intrusive_ptr<shoal::Work> calls, Timeouts timeouts, OnFailure on_failure) {
  auto work = c10::make_intrusive<Work>(std::move(calls), timeouts, std::move(on_failure));
  work->ending_ = work->on_gpu_ ? work->on_gpu_->ending_unless_captured() : work->calls_->ending();
  if (!work->ending_) return work;
  auto ready = std::chrono::steady_clock::now() + kTimeForHooks;
  work->ending_->addCallback([work, ready, maker = std::this_thread::get_id()](Future& ended) {
    if (std::this_thread::get_id() != maker) std::this_thread::sleep_until(ready);
    // A hook on the thread that has the lock may be waiting for this thread.
    if (std::unique_lock lock(work->publishing_, std::try_to_lock); lock) work->publish(ended.exception_ptr());
  });
  return work;
}

void Work::wait() { await(false); }

void Work::waitBlocking() { await(true); }

void Work::await(bool on_host) {
  runWaitPreHooks();
  if (on_gpu_ && on_host && !ending_) refuse("a captured call ends only when it is replayed; wait for its stream");
  // On the CPU the timeout of a send or receive runs only while it is waited for. On a GPU it makes the host wait.
  Timeout timeout = timeouts_.own;
  if (on_gpu_) timeout = !on_host ? kNoTimeout : timeout > kNoTimeout ? timeout : Timeout::max();
  try {
    calls_->wait(timeout);
  } catch (const Error&) {
    if (!on_gpu_) publish(std::current_exception());  // on a GPU the error may be a later call's
    throw;
  }
  if (on_gpu_) on_gpu_->release_tensors();
  // Only the ending knows whether the kernels of a communicator that is closed by now were aborted.
  if (on_host) ending_->wait();
  if (ending_ && ending_->completed()) {
    if (auto failure = publish(ending_->exception_ptr())) std::rethrow_exception(failure);
  }
  runWaitPostHooks();
}

void Work::markCompleted(c10::intrusive_ptr<Future> future, std::vector<at::Tensor> outputs) {
  // Whoever waits for the future follows the stream that is current now.
  c10::OptionalStreamGuard guard;
  if (on_gpu_) guard.reset_stream(on_gpu_->stream());
  future->markCompleted(c10::IValue(outputs));
}

std::exception_ptr Work::publish(const std::exception_ptr& failure) {
  std::lock_guard lock(publishing_);
  if (std::exchange(published_, true)) return failure_;
  WorkStatus status = WorkStatus::COMPLETED;
  try {
    if (failure) std::rethrow_exception(failure);
  } catch (const Error& error) {
    if (!on_gpu_ || error.status != SHOAL_CLOSED) {  // closing waits for kernels, but not for the news of their end
      failure_ = failure;
      status = error.status == SHOAL_TIMEOUT ? WorkStatus::TIMEDOUT : WorkStatus::ERROR;
      on_failure_(error);
    }
  } catch (const std::exception&) {
    failure_ = failure;
    status = WorkStatus::ERROR;
  }
  setStatus(status);
  return failure_;
}

}  // namespace shoal::torchcomms
