// A running launch: its blocks, their warps and their threads.
#pragma once

#include <vector>

#include "context.h"
#include "ordering.h"
#include "queue.h"
#include "routes.h"
#include "thread.h"

namespace emulator {

class Scheduler;
class Fiber;
struct Launch;

// An epoch ends when nothing can make progress but what is being starved.
using Epoch = Word;

// Where the threads of a block or of a warp meet.
struct Barrier {
  unsigned parties = 0, exited = 0;
  std::vector<Fiber*> waiting;
  Site site;
  bool any_vote = false;
  Stamp acquired = 0;
};

struct Warp {
  Barrier barrier;
  unsigned shuffled[64];  // by lane
  Epoch starved_until = 0;
};

struct Block {
  Launch* launch = nullptr;
  Epoch starved_until = 0;
  unsigned blocked = 0;  // threads at any barrier
  Horizon horizon;
  Stamp last_barrier = 0;
  Barrier barrier;
  std::vector<Warp> warps;
  std::vector<Fiber*> threads;
  std::vector<Chunk> shared;
  void* state = nullptr;
};

struct Launch {
  Operation* operation;
  // One in this many chances to starve a part of the launch is taken; none if zero.
  unsigned starvation_odds = 0;
  Epoch starved_until = 0;
  std::vector<unsigned> unstarted;
  std::vector<Block*> started;
  unsigned running = 0;
};

class Fiber final : public Thread {
 public:
  explicit Fiber(Scheduler& scheduler) : scheduler_(scheduler) {}

  void prepare(Block& block, unsigned block_number, unsigned thread_number);
  Block& block() const { return *block_; }
  bool starved(Epoch now) const {
    return starved_until_ > now || warp_->starved_until > now || block_->starved_until > now ||
           block_->launch->starved_until > now;
  }
  // Puts the kernel, the block and the thread before the message.
  std::string describe(const char* message) const;

  bool sync_block(bool vote, Site site) override;
  bool sync_warp(bool vote, Site site) override;
  unsigned shuffle_xor(unsigned value, unsigned mask, Site site) override;
  void spin(bool sleeping) override;
  void* shared(Word bytes) override;
  bool loads(const void* from, Word bytes) override;
  bool stores(const void* to, Word bytes) override;
  Word load_flag(const void* from, bool acquire) override;
  Word store_flag(void* to, Word value) override;
  void acquire() override;
  void fence() override;
  Halves load_flagged(const void* from) override;
  void store_flagged(void* to, Halves value) override;
  Halves load_lines(const void* from, Site site) override;
  void store_lines(void* to, Halves value, Site site) override;
  Halves load_pack(const void* from) override;
  void store_pack(void* to, Halves value) override;
  Reach reach(const void* address) override;
  const Kernel& kernel() const override { return *block_->launch->operation->kernel; }
  void*& block_state() override { return block_->state; }
  unsigned draw(unsigned bound) override;
  void may_yield(unsigned odds) override;
  void note_progress() override;
  void fail(const char* format, ...) override;

  Context context;

 private:
  static void run();
  void exit();
  bool arrive(Barrier& barrier, bool vote, Site site);
  void open(Barrier& barrier);
  void access(const void* address, Word bytes, unsigned preemption_odds);
  Route& route_to(const void* address);
  void maybe_preempt(unsigned odds);
  void maybe_starve(unsigned rarity);
  void move_lines(bool storing, Site site);
  void move_line(Fiber* const* line, bool storing);
  void move_part_of_line(bool storing);
  void let_pollers_run();

  Scheduler& scheduler_;
  Block* block_ = nullptr;
  Warp* warp_ = nullptr;
  Route* routes_ = nullptr;  // of its device
  Epoch starved_until_ = 0;
  Horizon horizon_;
  bool vote_result_ = false;
  // This lane's part of a load_lines or store_lines.
  Halves* line_address_ = nullptr;
  Halves line_value_ = {};
};

static_assert(sizeof(Fiber) <= kThreadBytes);

}  // namespace emulator
