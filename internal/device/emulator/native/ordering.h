// Weak ordering of packs. A store reaches memory at once, but another block may still load the old
// value until the writer has released the store and the reader has acquired after it. Plain accesses
// and the host see memory as it is.
#pragma once

#include <vector>

#include "thread.h"

namespace emulator {

// Counts the stores of packs.
using Stamp = Word;

inline bool operator==(Halves a, Halves b) { return a.low == b.low && a.high == b.high; }

// The latest stores that a thread or a block has made visible, and has made sure to see. Threads and
// blocks are reused but never freed, and these only grow.
struct Horizon {
  Stamp released = 0, acquired = 0;
};

class RecentStores {
 public:
  Stamp now() const { return now_; }

  void store(Halves* to, Halves value, const Horizon& thread, const Horizon& block) {
    slot(to) = {to, ++now_, *to, value, &thread, &block};
    *to = value;
  }

  // Returns the value that the reader could still get in place of the one in memory, if there is one.
  const Halves* stale(const Halves* from, const Horizon& thread, const Horizon& block) {
    const Store& store = slot(from);
    if (store.address != from || store.block == &block || !(store.after == *from)) return nullptr;
    const bool released = store.stamp <= store.thread->released || store.stamp <= store.block->released;
    const bool acquired = store.stamp <= thread.acquired || store.stamp <= block.acquired;
    return released && acquired ? nullptr : &store.before;
  }

 private:
  struct Store {
    const Halves* address;
    Stamp stamp;
    Halves before, after;
    const Horizon *thread, *block;
  };
  static constexpr Word kSlots = 1 << 13;

  // A store that loses its slot has simply become visible early.
  Store& slot(const Halves* address) {
    const Word pack = Word(address) / sizeof(Halves);
    return slots_[(pack + pack / kSlots * 2654435761u) % kSlots];
  }

  std::vector<Store> slots_ = std::vector<Store>(kSlots);
  Stamp now_ = 0;
};

}  // namespace emulator
