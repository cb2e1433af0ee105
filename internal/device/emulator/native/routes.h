// Whose memory an address is, and what becomes of each device's accesses to it.
#pragma once

#include <atomic>
#include <cstdlib>
#include <vector>

#include "thread.h"

namespace emulator {

// The twins of the Go constants. Devices are numbered from kFirstDevice, and kPrivate may be added to them.
using Owner = unsigned short;
constexpr Owner kNobody = 0, kHost = 1, kFirstDevice = 2, kPrivate = 0x8000;
enum class Path : unsigned char { kWhole, kTearing, kBroken, kNone };

// Only the scheduler's thread adds, so no addition needs a locked instruction.
class Counter {
 public:
  void add(Word amount) { value_.store(get() + amount, std::memory_order_relaxed); }
  Word get() const { return value_.load(std::memory_order_relaxed); }

 private:
  std::atomic<Word> value_ = 0;
};

struct Route {
  Path path = Path::kWhole;
  Counter loaded, stored;  // bytes
};

// A page table, since every access of a kernel looks here. The Go side assigns while kernels run.
class Owners {
 public:
  Owners() = default;
  Owners(const Owners&) = delete;
  ~Owners() {
    for (Owner* leaf : allocated_) free(leaf);
    free(leaves_);
  }

  void assign(Word address, Word bytes, Owner owner) {
    for (Word page = address / kPageBytes; page * kPageBytes < address + bytes; page++) {
      Owner*& leaf = leaves_[page / kLeafPages % kLeaves];
      if (!leaf) __atomic_store_n(&leaf, allocated_.emplace_back(zeros<Owner>(kLeafPages)), __ATOMIC_RELEASE);
      __atomic_store_n(leaf + page % kLeafPages, owner, __ATOMIC_RELAXED);
    }
  }

  Owner of(const void* address) const {
    const Word page = Word(address) / kPageBytes;
    const Owner* leaf = __atomic_load_n(leaves_ + page / kLeafPages % kLeaves, __ATOMIC_ACQUIRE);
    return leaf ? __atomic_load_n(leaf + page % kLeafPages, __ATOMIC_RELAXED) : kNobody;
  }

 private:
  // Together they cover addresses of 48 bits.
  static constexpr Word kPageBytes = 1 << 12, kLeafPages = 1 << 19, kLeaves = 1 << 17;

  // Unlike a vector's, these pages cost nothing until they are used.
  template <typename T>
  static T* zeros(Word count) {
    return static_cast<T*>(calloc(count, sizeof(T)));
  }

  Owner** const leaves_ = zeros<Owner*>(kLeaves);
  std::vector<Owner*> allocated_;
};

class Routes {
 public:
  // The paths are by device, then by owner.
  Routes(Word devices, const Path* paths) : row_(kFirstDevice + devices), routes_(devices * row_) {
    for (Route& route : routes_) route.path = *paths++;
  }

  // A device's routes, by owner.
  Route* from(Word device) { return &routes_[device * row_]; }

 private:
  const Word row_;
  std::vector<Route> routes_;
};

}  // namespace emulator
