// Runs all launches of all devices on one thread, in a random order.
//
// It works in rounds. A round runs threads until each spins, waits or is starved, or until a random
// budget is spent; then spinning threads get another turn. A full round that changes nothing ends the
// epoch, so whatever is starved stays so until the others have run as far ahead as they can.
#pragma once

#include <algorithm>
#include <deque>
#include <list>
#include <new>
#include <vector>

#include "grid.h"

namespace emulator {

// SplitMix64.
class Random {
 public:
  explicit Random(Word seed) : state_(seed) {}
  Word next() {
    Word mixed = state_ += 0x9e3779b97f4a7c15;
    mixed = (mixed ^ mixed >> 30) * 0xbf58476d1ce4e5b9;
    mixed = (mixed ^ mixed >> 27) * 0x94d049bb133111eb;
    return mixed ^ mixed >> 31;
  }
  unsigned below(Word bound) { return (next() >> 32) * bound >> 32; }
  // Never true for zero.
  bool one_in(unsigned odds) { return odds != 0 && below(odds) == 0; }

  template <typename T>
  T take(std::vector<T>& from) {
    std::swap(from[below(from.size())], from.back());
    const T taken = from.back();
    from.pop_back();
    return taken;
  }

 private:
  Word state_;
};

// The twin of the Go type settings.
struct Settings {
  Word devices, resident_blocks, seed, crowd;
  bool strong_memory, tearing_loads;
};

class Scheduler {
 public:
  Scheduler(Queue& queue, const Settings& settings, const Path* paths)
      : routes(settings.devices, paths),
        random(settings.seed),
        strong_memory(settings.strong_memory),
        tearing_loads(settings.tearing_loads),
        queue_(queue),
        room_(settings.resident_blocks),
        crowd_(settings.crowd),
        resident_(settings.devices) {}

  ~Scheduler() {
    for (Fiber* fiber : all_fibers_) {
      fiber->~Fiber();
      StackPool::instance().give_back(fiber);
    }
  }

  // Returns when the queue stops.
  void run() {
    while (!queue_.stop_reason()) {
      progressed_ = false;
      accept();
      start_blocks();
      run_round();
      retire();
      if (progressed_) last_progress_ = Clock::now();
      const bool stalled = !progressed_ && ready_.empty();
      if (stalled && starved_.empty() && retiring_.empty()) {
        rest();
      } else if (stalled || ++rounds_ % kLongestEpochRounds == 0) {
        epoch_++;
        wake_all(starved_);
      }
    }
  }

  // From any thread.
  void reseed(Word seed) {
    next_seed_ = seed;
    reseeded_ = true;
  }

  Word resident_blocks(Word device) const { return resident_[device]; }
  Owners owners;
  Routes routes;

  // The rest is for the running fiber.

  Random random;
  RecentStores stores;
  const bool strong_memory, tearing_loads;

  Fiber* current() const { return current_; }
  void note_progress() { progressed_ = true; }
  Epoch draw_epoch() { return epoch_ + 1 + random.below(3); }
  void wake(Fiber& fiber) { ready_.push_back(&fiber); }

  void spin(bool sleeping) {
    spinning_.push_back(current_);
    all_sleeping_ &= sleeping;
    suspend();
  }

  // Returns when the running fiber has been woken and picked again.
  void suspend() {
    Fiber* previous = std::exchange(current_, pick());
    if (previous != current_) context_of(previous).switch_to(context_of(current_));
  }

  void fail(std::string reason) {
    queue_.stop(std::move(reason));
    budget_ = 0;
    suspend();
  }

  // Only start_blocks reuses the fibers, so the last of them may still run on its stack.
  void end_block(Block& block) {
    idle_fibers_.insert(idle_fibers_.end(), block.threads.begin(), block.threads.end());
    resident_[block.launch->operation->device]--;
    block.launch->running--;
  }

 private:
  static constexpr Word kLongestEpochRounds = 1024;
  static constexpr auto kSpinSlice = std::chrono::microseconds(50);
  static constexpr Clock::duration kShortestNap = std::chrono::microseconds(100);
  static constexpr Clock::duration kLongestNap = std::chrono::milliseconds(1);
  static constexpr auto kRoomPatience = std::chrono::seconds(10);

  // A copy that has not been made, or a launch whose end has not been announced.
  struct Retiring {
    Operation* operation;
    std::vector<Block*> blocks;
    Epoch due;
  };

  Context& context_of(Fiber* fiber) { return fiber ? fiber->context : home_; }

  Fiber* pick() {
    while (budget_ > 0 && !ready_.empty()) {
      Fiber* fiber = random.take(ready_);
      if (!fiber->starved(epoch_)) {
        budget_--;
        return fiber;
      }
      starved_.push_back(fiber);
    }
    return nullptr;
  }

  void wake_all(std::vector<Fiber*>& fibers) {
    ready_.insert(ready_.end(), fibers.begin(), fibers.end());
    fibers.clear();
  }

  Epoch now_or_later(unsigned odds) { return random.one_in(odds) ? draw_epoch() : epoch_; }

  void accept() {
    const std::vector<Operation*> runnable = queue_.take_runnable();
    if (reseeded_.exchange(false)) random = Random(next_seed_);
    for (Operation* operation : runnable) {
      progressed_ = true;
      if (!operation->kernel) {
        retiring_.push_back({operation, {}, now_or_later(2)});
        continue;
      }
      constexpr unsigned kOdds[] = {0, 16, 4, 2};
      Launch& launch = launches_.emplace_back(Launch{operation, kOdds[random.below(4)]});
      launch.starved_until = now_or_later(4);
      for (unsigned number = 0; number < operation->blocks; number++) launch.unstarted.push_back(number);
    }
  }

  void start_blocks() {
    for (Launch& launch : launches_) {
      for (auto& resident = resident_[launch.operation->device]; resident < room_ && !launch.unstarted.empty();
           resident++) {
        if (!start_block(launch, random.take(launch.unstarted))) return queue_.stop("no memory for a thread's stack");
      }
    }
  }

  bool start_block(Launch& launch, unsigned number) {
    if (idle_blocks_.empty()) idle_blocks_.push_back(&all_blocks_.emplace_back());
    Block& block = *idle_blocks_.back();
    idle_blocks_.pop_back();
    launch.started.push_back(&block);
    launch.running++;

    const Kernel& kernel = *launch.operation->kernel;
    const unsigned threads = (launch.operation->threads + kernel.fiber_threads - 1) / kernel.fiber_threads;
    const unsigned lanes = kernel.warp_lanes;
    block.launch = &launch;
    block.starved_until = now_or_later(2 * launch.starvation_odds);
    block.horizon.acquired = stores.now();
    block.barrier.parties = threads;
    block.barrier.exited = 0;
    block.shared.clear();
    block.state = nullptr;
    block.warps.resize((threads + lanes - 1) / lanes);
    for (unsigned first = 0; first < threads; first += lanes) {
      Warp& warp = block.warps[first / lanes];
      warp.barrier.parties = std::min(lanes, threads - first);
      warp.barrier.exited = 0;
      warp.starved_until = now_or_later(2 * launch.starvation_odds);
    }
    block.threads.resize(threads);
    for (unsigned thread = 0; thread < threads; thread++) {
      Fiber* fiber = block.threads[thread] = take_fiber();
      if (!fiber) return false;
      fiber->prepare(block, number, thread);
      wake(*fiber);
    }
    return true;
  }

  Fiber* take_fiber() {
    if (idle_fibers_.empty()) {
      void* place = StackPool::instance().take();
      return place ? all_fibers_.emplace_back(new (place) Fiber(*this)) : nullptr;
    }
    Fiber* fiber = idle_fibers_.back();
    idle_fibers_.pop_back();
    return fiber;
  }

  void run_round() {
    wake_all(spinning_);
    all_sleeping_ = true;
    budget_ = queue_.stop_reason() ? 0 : 64 + random.below(16 * (all_fibers_.size() - idle_fibers_.size()));
    suspend();
  }

  void retire() {
    if (queue_.stop_reason()) return;
    launches_.remove_if([&](Launch& launch) {
      if (launch.running > 0 || !launch.unstarted.empty()) return false;
      // The delay gives peers time to read what the launch stored but never released.
      retiring_.push_back({launch.operation, std::move(launch.started), now_or_later(2)});
      return true;
    });
    retiring_.remove_if([&](Retiring& entry) {
      if (entry.due > epoch_) return false;
      Operation& operation = *entry.operation;
      if (operation.bytes) __builtin_memmove(operation.to, operation.from, operation.bytes);
      for (Block* block : entry.blocks) {
        block->horizon.released = stores.now();
        idle_blocks_.push_back(block);
      }
      queue_.complete(operation);
      return progressed_ = true;
    });
  }

  // Only the host can help now. Spinning threads still get turns, since they may count them.
  void rest() {
    if (launches_.empty()) return queue_.await_runnable(std::chrono::hours(1));
    if (Clock::now() - last_progress_ > kRoomPatience) refuse_overfull_device();
    const Clock::duration busy = Clock::now() - std::max(last_nap_, last_progress_);
    if (!all_sleeping_ && busy < kSpinSlice) return;
    queue_.await_runnable(crowd_ * std::clamp(3 * busy, kShortestNap, kLongestNap));
    last_nap_ = Clock::now();
  }

  void refuse_overfull_device() {
    for (const Launch& launch : launches_) {
      if (launch.unstarted.empty()) continue;
      queue_.stop(std::string("kernel ") + launch.operation->kernel->name +
                  " cannot start all its blocks, because spinning blocks fill the device: launch fewer blocks, or "
                  "give the emulator more processors");
    }
  }

  Queue& queue_;
  const Word room_;  // for blocks on a device
  const int crowd_;
  std::vector<std::atomic<Word>> resident_;  // blocks, by device
  std::list<Launch> launches_;
  std::list<Retiring> retiring_;
  std::deque<Block> all_blocks_;
  std::vector<Block*> idle_blocks_;
  std::vector<Fiber*> all_fibers_, idle_fibers_, ready_, spinning_, starved_;

  Context home_;
  Fiber* current_ = nullptr;  // null while the scheduler itself runs
  Epoch epoch_ = 0;
  Word rounds_ = 0, budget_ = 0;
  bool progressed_ = false, all_sleeping_ = true;
  Clock::time_point last_progress_, last_nap_;
  std::atomic<Word> next_seed_ = 0;
  std::atomic<bool> reseeded_ = false;
};

}  // namespace emulator
