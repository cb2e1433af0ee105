// What a call returns: something to wait for, on the host or on a stream.
#ifndef SHOAL_TORCH_WORK_H
#define SHOAL_TORCH_WORK_H

#include <c10/core/Event.h>
#include <c10/core/Stream.h>

#include <array>
#include <atomic>
#include <memory>
#include <mutex>
#include <thread>
#include <torch/csrc/distributed/c10d/Work.hpp>

#include "batch.h"

namespace shoal {

using Future = c10::ivalue::Future;

// How a batch starts, and what PyTorch's tools call it.
struct Launch {
  bool asynchronous = true;
  Timeout timeout = {};  // for calls on the host, instead of the group's
  // Marks a lone send or receive, which the other ranks know nothing of.
  std::optional<int> peer = {};
  c10d::OpType type = c10d::OpType::UNKNOWN;
  const char* title = nullptr;  // for the profiler
  bool always_work = false;     // even for a synchronous batch
  bool timed = false;           // whether work on a GPU knows its duration
};

class HostWork;

// Threads that complete futures, in the order in which their work ends.
//
// A future's callback may wait for a call of its own. So what one thread's callbacks ask for goes to the next thread.
class Completer {
 public:
  // Has the thread complete the work's future once the handle's work has ended.
  void watch(shoal_work handle, c10::intrusive_ptr<HostWork> work);
  // All work must have ended.
  void stop();

 private:
  struct Level {
    shoal_queue queue = 0;
    std::thread thread;
  };
  std::mutex mutex_;
  std::array<Level, 4> levels_;
  bool stopped_ = false;
};

struct Communicator {
  // As Wait::call, and notes a failure that the program now hears of.
  template <typename Function, typename... Arguments>
  void call(Wait& wait, Function function, Arguments... arguments) {
    try {
      wait.call(function, arguments...);
    } catch (const Error& error) {
      if (error.status != SHOAL_INVALID) note_failure(error.status);
      throw;
    }
  }
  void note_failure(int status);
  void wait_for_stream(void* stream, Timeout timeout);

  // If a module sets it, it is called on the thread that first sees a communicator fail. It must not throw.
  static inline void (*on_failure)() = nullptr;

  shoal_comm handle = 0;
  std::atomic<bool> has_reported_failure = false;
  Completer completer;
};

// Calls that have ended, unless a subclass says otherwise. A future's value is the list of the outputs.
class Work : public c10d::Work {
 public:
  Work(Batch batch, int rank, const Launch& launch, uint64_t sequence);

  bool isCompleted() override { return true; }
  bool isSuccess() const override { return !exception(); }
  int sourceRank() const override { return batch_.source_rank(); }
  std::vector<at::Tensor> result() override { return {batch_.results.begin(), batch_.results.end()}; }
  bool wait(Timeout timeout = kNoTimeout) override;
  void synchronize() override { wait(); }
  void blockCurrentStream() override { wait(); }
  c10::intrusive_ptr<Future> getFuture() override;
  c10::intrusive_ptr<Future> getFutureResult() override;
  uint64_t getSequencenumber() const override { return sequence_; }

  // A future that completes, or fails, when the calls have really ended. On a GPU getFuture does not wait for that.
  virtual c10::intrusive_ptr<Future> ending() { return getFuture(); }

  Batch& batch() { return batch_; }
  // Ends the profiler's record.
  void end_record() {
    if (recordFunctionEndCallback_) finish();
  }

 protected:
  Batch batch_;

 private:
  uint64_t sequence_;
};

// Calls on host memory. The core moves them on by itself; whoever first sees them end delivers them.
class HostWork : public Work {
 public:
  using Work::Work;
  ~HostWork() override;

  // The work must be kept alive until it is completed, which without a handle is at once.
  void adopt(std::shared_ptr<Communicator> comm, shoal_work handle);

  bool isCompleted() override;
  std::exception_ptr exception() const override;
  // A timeout that passes fails the group.
  bool wait(Timeout timeout = kNoTimeout) override;
  void abort() override;
  c10::intrusive_ptr<Future> getFuture() override;

  // Once the calls have ended, this runs the future's callbacks, unless another thread has begun to.
  void complete_future();

 private:
  void await(Timeout timeout);
  void settle(std::exception_ptr failure);

  std::shared_ptr<Communicator> comm_;
  shoal_work handle_ = 0;
  std::once_flag settling_;
  std::atomic<bool> settled_ = false, future_claimed_ = false;
  c10::intrusive_ptr<Future> future_;
};

// Calls that are queued on a GPU's stream.
class StreamWork : public Work {
 public:
  // The calls go on `stream`, which from now on follows `origin`, where their tensors were made.
  StreamWork(Batch batch, int rank, const Launch& launch, uint64_t sequence, std::shared_ptr<Communicator> comm,
             c10::Stream origin, c10::Stream stream);
  ~StreamWork() override;

  // Follows the queueing of the calls.
  void mark_end();
  // Does what the destructor does to the tensors, for work that is kept until its kernels end. It then has no result.
  void release_tensors();
  c10::Stream stream() const { return stream_; }

  bool isCompleted() override { return has_ended(); }
  std::exception_ptr exception() const override;
  // Makes the current stream wait. As with NCCL, a timeout makes the host wait too.
  bool wait(Timeout timeout = kNoTimeout) override;
  void abort() override;
  c10::intrusive_ptr<Future> getFuture() override;
  c10::intrusive_ptr<Future> ending() override;
  // The same, but null for calls in a graph, which run at each replay and have no one end.
  c10::intrusive_ptr<Future> ending_unless_captured();
  // In milliseconds.
  float getDuration() const override;

 private:
  bool has_ended() const;

  std::shared_ptr<Communicator> comm_;
  c10::Stream origin_, stream_;
  c10::Event start_, end_;
  std::atomic<bool> origin_follows_;
  c10::intrusive_ptr<Future> future_;
};

}  // namespace shoal

#endif
