// Calls that are held back to start together, and what becomes of them if one is refused.
#ifndef SHOAL_TORCH_C10D_COALESCING_H
#define SHOAL_TORCH_C10D_COALESCING_H

#include "../work.h"

namespace shoal {

// A call of a coalesced batch. It stands for the batch's work, once there is one.
class HeldWork final : public c10d::Work {
 public:
  // PyTorch waits for a blocking call at once, but in a block it is meant to end with the block.
  bool wait(Timeout timeout = kNoTimeout) override { return is_open || started().wait(timeout); }
  bool isCompleted() override { return started().isCompleted(); }
  bool isSuccess() const override { return started().isSuccess(); }
  std::exception_ptr exception() const override { return started().exception(); }
  std::vector<at::Tensor> result() override { return started().result(); }
  void synchronize() override { wait(); }
  void blockCurrentStream() override { wait(); }
  c10::intrusive_ptr<Future> getFuture() override { return started().getFuture(); }

  bool is_open = true;
  c10::intrusive_ptr<shoal::Work> work;

 private:
  shoal::Work& started() const {
    if (!work) refuse("this call has not been made, as its coalescing has failed or not ended; wait after its end");
    return *work;
  }
};

// One thread at a time coalesces, and the calls of others go ahead.
class Coalescing {
 public:
  bool holds_calls() const { return thread_.load(std::memory_order_relaxed) == std::this_thread::get_id(); }

  void start(Batch batch) {
    if (holds_calls() && !take().first.calls.empty()) {
      refuse("the last coalescing has not ended, so its calls were not made; end each before the next");
    }
    std::thread::id nobody;
    if (!thread_.compare_exchange_strong(nobody, std::this_thread::get_id())) {
      refuse("another thread is coalescing on this group; give each thread its own");
    }
    batch_ = std::move(batch);
    held_ = c10::make_intrusive<HeldWork>();
    failure_ = nullptr;
  }

  // A refusal waits for the end. After an exception inside its block, PyTorch would keep every later all-reduce to
  // itself, where no backend can see it.
  template <typename Add>
  c10::intrusive_ptr<HeldWork> hold(Add add) {
    try {
      if (!failure_) add(*batch_);
    } catch (...) {
      failure_ = std::current_exception();
    }
    return held_;
  }

  template <typename Start>
  c10::intrusive_ptr<Work> end(Start start) {
    if (!holds_calls()) refuse("coalescing has not begun on this thread; start it first");
    std::exception_ptr failure = failure_;
    auto [batch, held] = take();
    if (failure) std::rethrow_exception(failure);
    return held->work = start(std::move(batch));
  }

  // For a call that cannot be held, and that shows a block to have been left by an exception.
  void require_ended(const char* call) {
    if (holds_calls() && !take().first.calls.empty()) {
      refuse("coalescing has not ended, so its calls were not made; end it before ", call);
    }
  }

 private:
  std::pair<Batch, c10::intrusive_ptr<HeldWork>> take() {
    held_->is_open = false;
    std::pair taken(std::move(*batch_), std::move(held_));
    thread_ = std::thread::id();
    return taken;
  }

  std::atomic<std::thread::id> thread_{};
  std::optional<Batch> batch_;
  c10::intrusive_ptr<HeldWork> held_;
  std::exception_ptr failure_;
};

}  // namespace shoal

#endif
