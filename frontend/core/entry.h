// What lies between a program's thread and Go. Every entry point of the core goes through it.
#ifndef SHOAL_ENTRY_H
#define SHOAL_ENTRY_H

#include <signal.h>
#include <stdbool.h>

#include "core.h"
#include "fpenv.h"

// What a thread gets back when it leaves.
typedef struct {
  shoal_fpenv fpenv;
  bool masked;
  sigset_t mask;
} shoal_entry;

#pragma GCC visibility push(hidden)

// A status other than SHOAL_OK refuses the call, and needs no shoal_leave.
int shoal_enter(shoal_entry* entry, shoal_error* e);
void shoal_leave(const shoal_entry* entry);

// Calls a wait's idle function as the program's own code, which may enter the core again.
int shoal_call_idle(const shoal_wait* w);

// Lets the handlers run whose signals have been held back since the thread entered.
void shoal_deliver_signals(void);

// Makes a thread's first call of Go, in which the runtime would unblock some signals. The caller restores the mask.
void shoal_call_go_first(void (*function)(void));

#pragma GCC visibility pop

// The body of an entry point, whose last parameter is the error e.
#define SHOAL_ENTER(call)                \
  {                                      \
    shoal_entry entry;                   \
    int status = shoal_enter(&entry, e); \
    if (status == SHOAL_OK) {            \
      status = call;                     \
      shoal_leave(&entry);               \
    }                                    \
    return status;                       \
  }

#endif
