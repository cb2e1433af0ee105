// Device work and the order between its pieces: where the Go side and the scheduler meet.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <map>
#include <mutex>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "thread.h"

namespace emulator {

using Clock = std::chrono::steady_clock;
// Names an operation. Zero counts as complete.
using Ticket = Word;

// The twin of the Go type work: a launch, a copy, or else a marker, which only orders other work.
struct Work {
  Word device;
  const Kernel* kernel;
  Word blocks, threads;
  void* to;
  const void* from;
  Word bytes;
  Word timer;  // if not zero, the key under which a marker notes the time
};

// Memory that is aligned for any type of a kernel.
struct alignas(128) Chunk {
  unsigned char bytes[128];
  static Word covering(Word size) { return (size + sizeof(Chunk) - 1) / sizeof(Chunk); }
};

struct Operation : Work {
  Ticket ticket = 0;
  std::vector<Chunk> argument;
  unsigned unmet = 0;
  std::vector<Operation*> dependents;
};

class Queue {
 public:
  Ticket submit(const Work& work, const void* argument, const Ticket* after, Word count) {
    std::lock_guard lock(mutex_);
    const Ticket ticket = ++last_ticket_;
    Operation& operation = pending_[ticket];
    static_cast<Work&>(operation) = work;
    operation.ticket = ticket;
    if (work.kernel) {
      operation.argument.resize(Chunk::covering(work.kernel->argument_bytes));
      __builtin_memcpy(operation.argument.data(), argument, work.kernel->argument_bytes);
    }
    for (Word i = 0; i < count; i++) {
      if (auto earlier = pending_.find(after[i]); earlier != pending_.end()) {
        earlier->second.dependents.push_back(&operation);
        operation.unmet++;
      }
    }
    if (operation.unmet == 0) advance({&operation});
    return ticket;
  }

  bool done(Ticket ticket) {
    std::lock_guard lock(mutex_);
    return pending_.count(ticket) == 0;
  }

  // Also ends when the queue stops.
  void wait(Ticket ticket) {
    std::unique_lock lock(mutex_);
    std::condition_variable wakeup;
    const auto entry = waiters_.emplace(ticket, &wakeup);
    wakeup.wait(lock, [&] { return stopped_ || pending_.count(ticket) == 0; });
    waiters_.erase(entry);
  }

  Word nanoseconds(Word timer) {
    std::lock_guard lock(mutex_);
    return std::chrono::nanoseconds(times_[timer].time_since_epoch()).count();
  }

  // The first reason stays.
  void stop(std::string reason) {
    std::lock_guard lock(mutex_);
    if (stopped_) return;
    reason_ = std::move(reason);
    stopped_ = true;
    arrival_.notify_one();
    for (auto [ticket, wakeup] : waiters_) wakeup->notify_one();
  }
  const char* stop_reason() const { return stopped_ ? reason_.c_str() : nullptr; }

  // The rest is the scheduler's side.

  std::vector<Operation*> take_runnable() {
    std::lock_guard lock(mutex_);
    return std::exchange(runnable_, {});
  }

  void await_runnable(Clock::duration patience) {
    std::unique_lock lock(mutex_);
    arrival_.wait_for(lock, patience, [&] { return stopped_ || !runnable_.empty(); });
  }

  void complete(Operation& operation) {
    std::lock_guard lock(mutex_);
    std::vector<Operation*> freed;
    retire(operation, freed);
    advance(std::move(freed));
  }

 private:
  void advance(std::vector<Operation*> freed) {
    while (!freed.empty()) {
      Operation* operation = freed.back();
      freed.pop_back();
      if (operation->kernel || operation->bytes) {
        runnable_.push_back(operation);
        arrival_.notify_one();
      } else {
        retire(*operation, freed);
      }
    }
  }

  void retire(Operation& operation, std::vector<Operation*>& freed) {
    const Ticket ticket = operation.ticket;
    if (operation.timer) times_[operation.timer] = Clock::now();
    for (Operation* dependent : operation.dependents) {
      if (--dependent->unmet == 0) freed.push_back(dependent);
    }
    pending_.erase(ticket);
    for (auto [waiter, end] = waiters_.equal_range(ticket); waiter != end; ++waiter) waiter->second->notify_one();
  }

  std::mutex mutex_;
  std::condition_variable arrival_;
  std::multimap<Ticket, std::condition_variable*> waiters_;
  std::unordered_map<Ticket, Operation> pending_;
  std::unordered_map<Word, Clock::time_point> times_;
  std::vector<Operation*> runnable_;
  Ticket last_ticket_ = 0;
  std::atomic<bool> stopped_ = false;
  std::string reason_;
};

}  // namespace emulator
