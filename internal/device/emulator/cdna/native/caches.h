// The memory model: what lies between a block's waves and memory, at its least helpful.
//
// Every block has a cache of its own, as if no two shared a die. It is empty when the block starts.
//   - A load without the scope of its address takes a cached line, however old, until an invalidation.
//   - Such a store stays in the cache until a write-back or the block's end. A write-back leaves out the stores
//     that another wave has not waited for, and happens only when its own wave waits for it.
//   - A store with that scope is queued until its wave waits, and its lines then arrive in any order.
//   - Over a path without whole lines, a line may tear at any multiple of 8 bytes.
// A block always sees its own stores. Caches and queues are finite, so some stores arrive early.
#pragma once

#include <algorithm>
#include <cstring>
#include <utility>
#include <vector>

#include "instruction.h"
#include "thread.h"

namespace cdna {

using emulator::Thread;

constexpr u32 kLineBytes = 64, kMostWaves = 8;
// One in this many accesses lets another wave run first, and one in this many lines tears, of those that may.
constexpr unsigned kPreemption = 8, kTearing = 4;

// Some bytes of a line.
struct Fragment {
  u64 line = 0;
  u64 mask = 0;  // a bit for each byte
  u64 words[kLineBytes / 8];

  u8* bytes() { return reinterpret_cast<u8*>(words); }
  u64* memory() const { return reinterpret_cast<u64*>(line); }

  // Goes word by word, because the host reads flags meanwhile.
  void copy_to(u64* to, u64 which) const {
    for (u32 i = 0; which != 0; i++, which >>= 8) {
      if (u8(which) == 0xff) {
        __atomic_store_n(to + i, words[i], __ATOMIC_RELEASE);
        continue;
      }
      for (u32 byte = 0; byte < 8; byte++) {
        if (which >> byte & 1) reinterpret_cast<u8*>(to + i)[byte] = words[i] >> 8 * byte;
      }
    }
  }

  void read_memory(u32 first_word, u32 end_word) {
    for (u32 i = first_word; i < end_word; i++) words[i] = __atomic_load_n(memory() + i, __ATOMIC_ACQUIRE);
  }
};

// A wave numbers its vector memory instructions from 1, and waits for them in that order.
struct Access {
  Thread& thread;
  u32 wave;
  u64 number;
  Scope scope;

  bool covers(bool local) const { return scope >= (local ? Scope::kDevice : Scope::kSystem); }
};

class Caches {
 public:
  void start_block() {
    generations_[0] = generations_[1] = ++last_generation_;
    std::fill_n(waves_, kMostWaves, Progress{});
  }

  void load(const Access& access, Fragment& into) {
    const Thread::Reach reach = access.thread.reach(into.memory());
    if (access.covers(reach.local)) return load_from_memory(access.thread, into, reach.loads_tear);
    send_queued(access.thread, into.line);
    Slot& slot = claim(access.thread, into.line, reach.local);
    if (slot.generation != generations_[slot.local]) {
      into.read_memory(0, 8);
      into.copy_to(slot.words, ~slot.mask);
      slot.generation = generations_[slot.local];
    }
    memcpy(into.words, slot.words, kLineBytes);
  }

  void store(const Access& access, Fragment fragment) {
    const Thread::Reach reach = access.thread.reach(fragment.memory());
    if (!access.covers(reach.local)) return store_in_cache(access, fragment, reach.local);
    evict(access.thread, fragment.line);
    if (reach.stores_tear && access.thread.draw(kTearing) == 0) {
      Fragment end = fragment;
      end.mask &= ~0ull << 8 * access.thread.draw(8);
      fragment.mask &= ~end.mask;
      enqueue(access, end);
    }
    enqueue(access, fragment);
  }

  // Leaves the block's view of a line in memory, for an atomic operation there.
  void settle(Thread& thread, u64 line) {
    send_queued(thread, line);
    evict(thread, line);
  }

  void invalidate(const Access& access) {
    for (bool local : {false, true}) {
      if (access.covers(local)) generations_[local] = ++last_generation_;
    }
  }

  void start_write_back(const Access& access) {
    Progress& wave = waves_[access.wave];
    wave.write_back_scope = wave.write_back ? std::max(wave.write_back_scope, access.scope) : access.scope;
    if (!wave.write_back) wave.write_back = access.number;
  }

  // Completes a wave's accesses up to a number.
  void await(Thread& thread, u32 wave, u64 number) {
    const auto due = [&](const Queued& store) { return store.wave == wave && store.number <= number; };
    while (send_any(thread, due)) thread.may_yield(kPreemption);
    Progress& progress = waves_[wave];
    progress.finished = std::max(progress.finished, number);
    if (progress.write_back == 0 || progress.write_back > number) return;
    progress.write_back = 0;
    write_back({thread, wave, number, progress.write_back_scope});
  }

  // Queued stores arrive in the end, even those of a wave that stands at a barrier.
  void drain(Thread& thread) {
    while (!queue_.empty()) send(thread, 0);
  }

  // Follows the last wave's last wait.
  void end_block(Thread& thread) { write_back({thread, 0, 0, Scope::kSystem}); }

 private:
  static constexpr u32 kSlots = 2048, kQueueLength = 48;

  // Its mask has the bytes that memory lacks.
  struct Slot : Fragment {
    u64 generation = 0;  // in which the other bytes were read
    bool local = false, listed = false;
    // The bytes that a wave has stored last, and the number of that access.
    u32 wave = 0;
    u64 recent = 0, number = 0;
  };

  struct Queued : Fragment {
    u32 wave;
    u64 number;
  };

  struct Progress {
    u64 finished = 0, write_back = 0;
    Scope write_back_scope = Scope::kBlock;
  };

  Slot& slot_of(u64 line) {
    const u64 number = line / kLineBytes;
    return slots_[(number + number / kSlots * 2654435761u) % kSlots];
  }

  Slot& claim(Thread& thread, u64 line, bool local) {
    Slot& slot = slot_of(line);
    if (slot.line != line) evict(thread, slot.line);
    slot.line = line;
    slot.local = local;
    return slot;
  }

  void evict(Thread& thread, u64 line) {
    Slot& slot = slot_of(line);
    if (slot.line != line) return;
    clean(thread, slot, slot.mask);
    slot.generation = slot.recent = 0;
  }

  void clean(Thread& thread, Slot& slot, u64 bytes) {
    if (bytes == 0) return;
    slot.copy_to(slot.memory(), bytes);
    slot.mask &= ~bytes;
    thread.note_progress();
  }

  u64 unfinished(const Slot& slot) const { return slot.number > waves_[slot.wave].finished ? slot.recent : 0; }

  void store_in_cache(const Access& access, const Fragment& fragment, bool local) {
    send_queued(access.thread, fragment.line);
    Slot& slot = claim(access.thread, fragment.line, local);
    fragment.copy_to(slot.words, fragment.mask);
    slot.recent = fragment.mask | (slot.mask != 0 && slot.wave == access.wave ? unfinished(slot) : 0);
    slot.mask |= fragment.mask;
    slot.wave = access.wave;
    slot.number = access.number;
    if (!std::exchange(slot.listed, true)) dirty_.push_back(&slot);
  }

  void write_back(const Access& access) {
    std::erase_if(dirty_, [&](Slot* slot) {
      if (access.covers(slot->local)) clean(access.thread, *slot, slot->mask & ~unfinished(*slot));
      slot->listed = slot->mask != 0;
      return !slot->listed;
    });
  }

  // A line tears in the way that fools a reader: its end, which holds the flag, is read after a pause.
  void load_from_memory(Thread& thread, Fragment& into, bool may_tear) {
    thread.may_yield(kPreemption);
    settle(thread, into.line);
    const u32 tear = may_tear && thread.draw(kTearing) == 0 ? thread.draw(8) : 0;
    into.read_memory(0, tear);
    if (tear != 0) thread.spin(false);
    into.read_memory(tear, 8);
  }

  void enqueue(const Access& access, const Fragment& fragment) {
    if (queue_.size() == kQueueLength) send(access.thread, access.thread.draw(kQueueLength));
    queue_.push_back({fragment, access.wave, access.number});
  }

  // Overtaking an earlier store, it takes the place of the bytes that they have in common.
  void send(Thread& thread, size_t index) {
    const Queued& store = queue_[index];
    for (size_t earlier = 0; earlier < index; earlier++) {
      if (queue_[earlier].line == store.line) queue_[earlier].mask &= ~store.mask;
    }
    Fragment before = store;
    before.read_memory(0, 8);
    store.copy_to(store.memory(), store.mask);
    if (memcmp(before.words, store.memory(), kLineBytes) != 0) thread.note_progress();
    queue_.erase(queue_.begin() + index);
  }

  template <class Test>
  bool send_any(Thread& thread, Test wanted) {
    for (size_t i = 0, start = queue_.empty() ? 0 : thread.draw(queue_.size()); i < queue_.size(); i++) {
      const size_t index = (start + i) % queue_.size();
      if (wanted(queue_[index])) return send(thread, index), true;
    }
    return false;
  }

  void send_queued(Thread& thread, u64 line) {
    while (send_any(thread, [&](const Queued& store) { return store.line == line; })) {
    }
  }

  std::vector<Slot> slots_ = std::vector<Slot>(kSlots);
  std::vector<Slot*> dirty_;
  std::vector<Queued> queue_;
  // Of other devices' lines, and of local ones. None comes twice, since the next block may be on another device.
  u64 generations_[2] = {}, last_generation_ = 0;
  Progress waves_[kMostWaves];
};

}  // namespace cdna
