// Stacks, and switching between them.
#pragma once

#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#include <mutex>
#include <vector>

#include "thread.h"

namespace emulator {

#ifdef __x86_64__

extern "C" __attribute__((visibility("hidden"))) void switch_stack(void** save, void* load);
asm(R"(
  .pushsection .text
switch_stack:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");

class Context {
 public:
  // The entry must not return.
  void prepare(void* stack_top, void (*entry)()) {
    constexpr int kSavedRegisters = 6;
    // Two words, so that the entry finds the stack aligned as after a call.
    Word* frame = static_cast<Word*>(stack_top) - 2;
    frame[0] = Word(entry);
    frame[1] = 0;
    stack_pointer_ = frame - kSavedRegisters;
  }
  void switch_to(Context& next) { switch_stack(&stack_pointer_, next.stack_pointer_); }

 private:
  void* stack_pointer_ = nullptr;
};

#else

// Portable, but each switch costs a system call.
class Context {
 public:
  void prepare(void* stack_top, void (*entry)()) {
    const Word bottom = Word(stack_top) / kStackBytes * kStackBytes;
    getcontext(state_.data());
    state_[0].uc_stack = {reinterpret_cast<void*>(bottom), 0, Word(stack_top) - bottom};
    state_[0].uc_link = nullptr;
    makecontext(state_.data(), entry, 0);
  }
  void switch_to(Context& next) { swapcontext(state_.data(), next.state_.data()); }

 private:
  std::vector<ucontext_t> state_ = std::vector<ucontext_t>(1);
};

#endif

// Stacks outlive an emulator, because mapping and first touching them costs more than a small test.
class StackPool {
 public:
  static StackPool& instance() {
    static auto* pool = new StackPool;
    return *pool;
  }

  // Returns the place of the stack's thread, or null if memory has run out.
  void* take() {
    std::lock_guard lock(mutex_);
    if (free_.empty() && !grow()) return nullptr;
    void* place = free_.back();
    free_.pop_back();
    return place;
  }

  void give_back(void* place) {
    std::lock_guard lock(mutex_);
    free_.push_back(place);
  }

 private:
  static constexpr Word kBatch = 256;
  // Each guard page costs two of the 65530 mappings that a process may have by default.
  static constexpr Word kMostGuarded = 8192;

  bool grow() {
    const Word bytes = (kBatch + 1) * kStackBytes, page = getpagesize();
    void* region = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (region == MAP_FAILED) return false;
    madvise(region, bytes, MADV_NOHUGEPAGE);
    const Word first = (Word(region) + kStackBytes - 1) / kStackBytes * kStackBytes;
    for (Word stack = first; stack < first + kBatch * kStackBytes; stack += kStackBytes) {
      if (made_++ < kMostGuarded && page < kStackBytes) mprotect(reinterpret_cast<void*>(stack), page, PROT_NONE);
      free_.push_back(reinterpret_cast<void*>(thread_address(stack)));
    }
    return true;
  }

  std::mutex mutex_;
  std::vector<void*> free_;
  Word made_ = 0;
};

}  // namespace emulator
