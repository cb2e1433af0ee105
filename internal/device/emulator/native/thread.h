// What compiled kernels and the emulator's runtime share. It includes nothing, so that kernels see
// no name that a GPU compiler would lack.
#pragma once

namespace emulator {

using Word = unsigned long long;

struct Halves {
  Word low, high;
};

// As a default argument, the place of the call.
struct Site {
  Site(const char* file = __builtin_FILE(), unsigned line = __builtin_LINE()) : file(file), line(line) {}
  const char* file;
  unsigned line;
};

// The KERNEL macro exports one of these.
struct Kernel {
  Word argument_bytes;  // first, for the Go side to read
  const char* name;
  unsigned warp_lanes, line_bytes;
  void (*run)(const void* argument);
  // How many of a block's threads each fiber stands for. Machine code runs a whole warp in one.
  unsigned fiber_threads = 1;
};

struct Index {
  unsigned x;
};

// A GPU thread. Other threads run only during calls of its methods.
class Thread {
 public:
  Index thread_index, block_index, block_size, grid_size;

  virtual bool sync_block(bool vote, Site site) = 0;
  virtual bool sync_warp(bool vote, Site site) = 0;
  virtual unsigned shuffle_xor(unsigned value, unsigned mask, Site site) = 0;
  virtual void spin(bool sleeping) = 0;
  virtual void* shared(Word bytes) = 0;

  // Counts an access that the kernel makes itself. False if its path is broken.
  virtual bool loads(const void* from, Word bytes) = 0;
  virtual bool stores(const void* to, Word bytes) = 0;

  virtual Word load_flag(const void* from, bool acquire) = 0;
  // Returns the old value.
  virtual Word store_flag(void* to, Word value) = 0;
  virtual void acquire() = 0;
  virtual void fence() = 0;

  virtual Halves load_flagged(const void* from) = 0;
  virtual void store_flagged(void* to, Halves value) = 0;
  virtual Halves load_lines(const void* from, Site site) = 0;
  virtual void store_lines(void* to, Halves value, Site site) = 0;
  virtual Halves load_pack(const void* from) = 0;
  virtual void store_pack(void* to, Halves value) = 0;

  // An interpreter of machine code has a memory model of its own, and builds it from these.
  struct Reach {
    bool local, stores_tear, loads_tear;
  };
  virtual Reach reach(const void* address) = 0;
  virtual const Kernel& kernel() const = 0;
  // Null when the block starts.
  virtual void*& block_state() = 0;
  virtual unsigned draw(unsigned bound) = 0;
  virtual void may_yield(unsigned odds) = 0;
  virtual void note_progress() = 0;

  // Stops the emulator with an error, and does not return.
  virtual void fail(const char* format, ...) __attribute__((format(printf, 2, 3))) = 0;
};

constexpr Word kStackBytes = 64 << 10;
constexpr Word kThreadBytes = 256;

// A thread lives at the top of its stack, and stacks are aligned to their size, so finding it needs
// no thread-local storage. The stagger spreads the tops over the cache's sets.
inline Word thread_address(Word within_stack) {
  const Word stack = within_stack / kStackBytes;
  return (stack + 1) * kStackBytes - kThreadBytes - stack % 47 * 64;
}

inline Thread& self() { return *reinterpret_cast<Thread*>(thread_address(Word(__builtin_frame_address(0)))); }

}  // namespace emulator
