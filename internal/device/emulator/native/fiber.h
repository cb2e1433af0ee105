// What a GPU thread's primitives do.
#pragma once

#include <cstdarg>
#include <cstdio>
#include <cstring>

#include "scheduler.h"

namespace emulator {

// One in this many accesses lets another thread run first.
constexpr unsigned kFlagPreemption = 4, kFlaggedPreemption = 8, kPackPreemption = 16;
// One in this many lines tears, of those that may.
constexpr unsigned kTearing = 4;
// What a load over a broken path gives.
constexpr Halves kAllOnes = {~0ull, ~0ull};

inline void Fiber::prepare(Block& block, unsigned block_number, unsigned thread_number) {
  const Operation& operation = *block.launch->operation;
  thread_index = {thread_number};
  block_index = {block_number};
  block_size = {unsigned(operation.threads)};
  grid_size = {unsigned(operation.blocks)};
  block_ = &block;
  warp_ = &block.warps[thread_number / operation.kernel->warp_lanes];
  routes_ = scheduler_.routes.from(operation.device);
  starved_until_ = 0;
  context.prepare(this, run);
}

inline void Fiber::run() {
  Fiber& fiber = static_cast<Fiber&>(self());
  fiber.maybe_starve(fiber.block_->barrier.parties);
  fiber.kernel().run(fiber.block_->launch->operation->argument.data());
  fiber.exit();
}

inline void Fiber::exit() {
  for (Barrier* barrier : {&block_->barrier, &warp_->barrier}) {
    if (!barrier->waiting.empty()) {
      fail("exits while others wait at the barrier at %s:%u", barrier->site.file, barrier->site.line);
    }
    barrier->exited++;
  }
  if (block_->barrier.exited == block_->barrier.parties) scheduler_.end_block(*block_);
  scheduler_.note_progress();
  scheduler_.suspend();
}

inline std::string Fiber::describe(const char* message) const {
  return std::string("kernel ") + kernel().name + " on device " + std::to_string(block_->launch->operation->device) +
         ", block " + std::to_string(block_index.x) + ", thread " + std::to_string(thread_index.x) + ": " + message;
}

inline void Fiber::fail(const char* format, ...) {
  char message[512];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message, sizeof message, format, arguments);
  va_end(arguments);
  scheduler_.fail(describe(message));
}

inline void Fiber::maybe_preempt(unsigned odds) {
  if (!scheduler_.random.one_in(odds)) return;
  scheduler_.wake(*this);
  scheduler_.suspend();
}

// Holds back this thread, or its warp, block or launch.
inline void Fiber::maybe_starve(unsigned rarity) {
  if (!scheduler_.random.one_in(rarity * block_->launch->starvation_odds)) return;
  Epoch* victims[] = {&starved_until_,       &starved_until_,        &warp_->starved_until,
                      &warp_->starved_until, &block_->starved_until, &block_->launch->starved_until};
  *victims[scheduler_.random.below(std::size(victims))] = scheduler_.draw_epoch();
  maybe_preempt(1);
}

inline void Fiber::spin(bool sleeping) { scheduler_.spin(sleeping); }

inline void* Fiber::shared(Word bytes) {
  if (block_->shared.empty()) {
    Chunk junk;
    for (unsigned char& byte : junk.bytes) byte = scheduler_.random.next() | 1;
    block_->shared.assign(Chunk::covering(bytes), junk);
  } else if (block_->shared.size() != Chunk::covering(bytes)) {
    fail("declares a second SHARED variable");
  }
  return block_->shared.data();
}

// Returns true at once to the last thread, which must open the barrier, and false to the others
// after it has.
inline bool Fiber::arrive(Barrier& barrier, bool vote, Site site) {
  if (barrier.exited > 0) fail("waits at the barrier at %s:%u for a thread that has exited", site.file, site.line);
  if (barrier.waiting.empty()) {
    barrier.site = site;
    barrier.any_vote = false;
    barrier.acquired = 0;
  } else if (site.line != barrier.site.line ||
             (site.file != barrier.site.file && strcmp(site.file, barrier.site.file))) {
    fail("divergent barriers at %s:%u and %s:%u", site.file, site.line, barrier.site.file, barrier.site.line);
  }
  barrier.any_vote |= vote;
  barrier.acquired = std::max(barrier.acquired, horizon_.acquired);
  if (barrier.waiting.size() + 1 == barrier.parties) return true;
  if (++block_->blocked == block_->barrier.parties) {
    fail("divergent barriers: some lanes of a warp wait for their warp and some for the block, at %s:%u",
         block_->barrier.site.file, block_->barrier.site.line);
  }
  barrier.waiting.push_back(this);
  scheduler_.suspend();
  return false;
}

inline void Fiber::open(Barrier& barrier) {
  block_->blocked -= barrier.waiting.size();
  barrier.waiting.push_back(this);
  for (Fiber* fiber : barrier.waiting) {
    fiber->vote_result_ = barrier.any_vote;
    fiber->horizon_.acquired = barrier.acquired;
    scheduler_.wake(*fiber);
  }
  barrier.waiting.clear();
  scheduler_.suspend();
}

inline bool Fiber::sync_block(bool vote, Site site) {
  if (arrive(block_->barrier, vote, site)) {
    block_->last_barrier = scheduler_.stores.now();
    open(block_->barrier);
  }
  maybe_starve(block_->barrier.parties);
  return vote_result_;
}

inline bool Fiber::sync_warp(bool vote, Site site) {
  if (arrive(warp_->barrier, vote, site)) open(warp_->barrier);
  return vote_result_;
}

inline unsigned Fiber::shuffle_xor(unsigned value, unsigned mask, Site site) {
  const unsigned lane = thread_index.x % kernel().warp_lanes;
  warp_->shuffled[lane] = value;
  sync_warp(false, site);
  value = warp_->shuffled[(lane ^ mask) % kernel().warp_lanes];
  sync_warp(false, site);
  return value;
}

inline void Fiber::access(const void* address, Word bytes, unsigned preemption_odds) {
  if (Word(address) % bytes != 0) fail("misaligned access of %llu bytes to %p", bytes, address);
  may_yield(preemption_odds);
}

inline void Fiber::may_yield(unsigned odds) {
  if (!scheduler_.random.one_in(odds)) return;
  maybe_starve(16);
  maybe_preempt(1);
}

inline unsigned Fiber::draw(unsigned bound) { return scheduler_.random.below(bound); }

inline void Fiber::note_progress() { scheduler_.note_progress(); }

inline Route& Fiber::route_to(const void* address) {
  const Owner owner = scheduler_.owners.of(address), holder = owner & ~kPrivate;
  Route& route = routes_[holder];
  if (route.path == Path::kNone) {
    fail("accesses %p on device %d, to which it has no path", address, holder - kFirstDevice);
  } else if (owner != holder && holder != kFirstDevice + block_->launch->operation->device) {
    fail("accesses %p in a pool of device %d, or in its VMM memory without access", address, holder - kFirstDevice);
  }
  return route;
}

inline Thread::Reach Fiber::reach(const void* address) {
  const Owner holder = scheduler_.owners.of(address) & ~kPrivate;
  const bool tears = routes_[holder].path == Path::kTearing;
  return {holder == kFirstDevice + block_->launch->operation->device, tears, tears || scheduler_.tearing_loads};
}

inline bool Fiber::loads(const void* from, Word bytes) {
  Route& route = route_to(from);
  route.loaded.add(bytes);
  return route.path != Path::kBroken;
}

inline bool Fiber::stores(const void* to, Word bytes) {
  Route& route = route_to(to);
  route.stored.add(bytes);
  return route.path != Path::kBroken;
}

inline Word Fiber::load_flag(const void* from, bool acquire) {
  access(from, sizeof(Word), kFlagPreemption);
  if (!loads(from, sizeof(Word))) return kAllOnes.low;
  if (acquire) this->acquire();
  return __atomic_load_n(static_cast<const Word*>(from), __ATOMIC_ACQUIRE);
}

inline Word Fiber::store_flag(void* to, Word value) {
  access(to, sizeof(Word), kFlagPreemption);
  if (!stores(to, sizeof(Word))) return kAllOnes.low;
  const Word old = __atomic_exchange_n(static_cast<Word*>(to), value, __ATOMIC_ACQ_REL);
  if (old != value) scheduler_.note_progress();
  // Lets the peer act on the flag before this thread does what it should have done first.
  maybe_starve(4);
  return old;
}

inline void Fiber::acquire() { horizon_.acquired = scheduler_.stores.now(); }

inline void Fiber::fence() {
  horizon_.released = horizon_.acquired = scheduler_.stores.now();
  block_->horizon.released = std::max(block_->horizon.released, block_->last_barrier);
  __atomic_thread_fence(__ATOMIC_ACQ_REL);
}

inline Halves Fiber::load_flagged(const void* from) {
  access(from, sizeof(Halves), kFlaggedPreemption);
  if (!loads(from, sizeof(Halves))) return kAllOnes;
  const Word* halves = static_cast<const Word*>(from);
  const unsigned first = scheduler_.random.below(2);
  Word value[2];
  value[first] = __atomic_load_n(halves + first, __ATOMIC_RELAXED);
  maybe_preempt(kFlaggedPreemption);
  value[!first] = __atomic_load_n(halves + !first, __ATOMIC_RELAXED);
  return {value[0], value[1]};
}

inline void Fiber::store_flagged(void* to, Halves value) {
  access(to, sizeof(Halves), kFlaggedPreemption);
  if (!stores(to, sizeof(Halves))) return;
  Word* halves = static_cast<Word*>(to);
  const unsigned first = scheduler_.random.below(2);
  for (unsigned half : {first, 1 - first}) {
    __atomic_store_n(halves + half, half ? value.high : value.low, __ATOMIC_RELAXED);
    scheduler_.note_progress();
    if (half == first) access(to, sizeof(Halves), kFlaggedPreemption);
  }
}

inline Halves Fiber::load_lines(const void* from, Site site) {
  line_address_ = static_cast<Halves*>(const_cast<void*>(from));
  move_lines(false, site);
  return line_value_;
}

inline void Fiber::store_lines(void* to, Halves value, Site site) {
  line_address_ = static_cast<Halves*>(to);
  line_value_ = value;
  move_lines(true, site);
}

// The last lane to arrive moves the whole warp's lines, starting with a random one.
inline void Fiber::move_lines(bool storing, Site site) {
  if (!arrive(warp_->barrier, false, site)) return;
  const unsigned lanes = kernel().warp_lanes, packs = kernel().line_bytes / sizeof(Halves), lines = lanes / packs;
  if (warp_->barrier.parties != lanes) fail("moves lines with part of a warp at %s:%u", site.file, site.line);
  Fiber* const* warp = &block_->threads[thread_index.x / lanes * lanes];
  for (unsigned i = 0, first = scheduler_.random.below(lines); i < lines; i++) {
    Fiber* const* line = warp + (first + i) % lines * packs;
    Halves* start = line[0]->line_address_;
    access(start, kernel().line_bytes, kFlagPreemption);
    for (unsigned pack = 0; pack < packs; pack++) {
      if (line[pack]->line_address_ != start + pack)
        fail("a line's packs are not consecutive at %s:%u", site.file, site.line);
    }
    move_line(line, storing);
  }
  open(warp_->barrier);
}

// A line tears in the way that fools a reader: its last pack, the flag, is stored first or loaded last.
inline void Fiber::move_line(Fiber* const* line, bool storing) {
  const unsigned bytes = kernel().line_bytes, packs = bytes / sizeof(Halves);
  Route& route = route_to(line[0]->line_address_);
  (storing ? route.stored : route.loaded).add(bytes);
  if (route.path == Path::kBroken) {
    for (unsigned pack = 0; pack < packs; pack++) line[pack]->line_value_ = kAllOnes;
    return;
  }
  const bool may_tear = route.path == Path::kTearing || (!storing && scheduler_.tearing_loads);
  const bool tears = may_tear && scheduler_.random.one_in(kTearing);
  if (storing) line[packs - 1]->move_part_of_line(storing);
  if (storing && tears) let_pollers_run();
  for (unsigned pack = 0; pack < packs - 1; pack++) line[pack]->move_part_of_line(storing);
  if (!storing && tears) let_pollers_run();
  if (!storing) line[packs - 1]->move_part_of_line(storing);
}

inline void Fiber::move_part_of_line(bool storing) {
  if (storing) {
    *line_address_ = line_value_;
    scheduler_.note_progress();
  } else {
    line_value_ = *line_address_;
  }
}

// Threads that spin run again only in the next round, so this one sits that round out.
inline void Fiber::let_pollers_run() {
  spin(false);
  spin(false);
}

inline Halves Fiber::load_pack(const void* from) {
  access(from, sizeof(Halves), kPackPreemption);
  if (!loads(from, sizeof(Halves))) return kAllOnes;
  const Halves* pack = static_cast<const Halves*>(from);
  const Halves* stale = scheduler_.strong_memory ? nullptr : scheduler_.stores.stale(pack, horizon_, block_->horizon);
  // Now and then the new value, because on a GPU every store arrives in the end.
  return stale && !scheduler_.random.one_in(8) ? *stale : *pack;
}

inline void Fiber::store_pack(void* to, Halves value) {
  access(to, sizeof(Halves), kPackPreemption);
  if (!stores(to, sizeof(Halves))) return;
  scheduler_.stores.store(static_cast<Halves*>(to), value, horizon_, block_->horizon);
  scheduler_.note_progress();
}

}  // namespace emulator
