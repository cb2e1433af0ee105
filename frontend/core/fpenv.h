// A thread's floating-point state: rounding, flushing of denormals, traps and flags. Go assumes the default one.
// <fenv.h> would also save the x87 unit's, which Go never uses and which takes longer than a small call.
#ifndef SHOAL_FPENV_H
#define SHOAL_FPENV_H

#include <stdint.h>

typedef struct {
  uint64_t control, flags;
} shoal_fpenv;

#if defined(__x86_64__)

enum { SHOAL_DEFAULT_CONTROL = 0x1f80, SHOAL_FLAG_BITS = 0x3f };

static inline shoal_fpenv shoal_get_fpenv(void) {
  uint32_t mxcsr = __builtin_ia32_stmxcsr();
  return (shoal_fpenv){mxcsr & ~SHOAL_FLAG_BITS, mxcsr & SHOAL_FLAG_BITS};
}

static inline void shoal_store_fpenv(shoal_fpenv state) { __builtin_ia32_ldmxcsr(state.control | state.flags); }

#elif defined(__aarch64__)

enum { SHOAL_DEFAULT_CONTROL = 0 };

static inline shoal_fpenv shoal_get_fpenv(void) {
  shoal_fpenv state;
  __asm__ volatile("mrs %0, fpcr\n\tmrs %1, fpsr" : "=r"(state.control), "=r"(state.flags));
  return state;
}

static inline void shoal_store_fpenv(shoal_fpenv state) {
  __asm__ volatile("msr fpcr, %0\n\tmsr fpsr, %1" : : "r"(state.control), "r"(state.flags));
}

#else
#error "Shoal's C libraries are for x86-64 and arm64"
#endif

// Switches to the default state, and returns the one before.
static inline shoal_fpenv shoal_default_fpenv(void) {
  shoal_fpenv before = shoal_get_fpenv();
  if (before.control != SHOAL_DEFAULT_CONTROL) shoal_store_fpenv((shoal_fpenv){SHOAL_DEFAULT_CONTROL, before.flags});
  return before;
}

static inline void shoal_restore_fpenv(shoal_fpenv before) {
  shoal_fpenv now = shoal_get_fpenv();
  if (now.control != before.control || now.flags != before.flags) shoal_store_fpenv(before);
}

#endif
