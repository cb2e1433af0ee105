// Turns a kernel's illegal access or division by zero into an error, where it would end the process.
#pragma once

#include <pthread.h>
#include <setjmp.h>
#include <signal.h>

#include <cstdio>
#include <mutex>
#include <string>
#include <vector>

namespace emulator {

class Traps {
 public:
  // Runs the function on a thread that is made for it. Returns what interrupted it, or nothing.
  template <typename Function>
  std::string guard(Function function) {
    static std::once_flag installed;
    std::call_once(installed, install);
    // The handler needs a stack of its own, both for Go's sake and to survive an overflow.
    stack_t stack = {handler_stack_.data(), 0, handler_stack_.size()};
    sigaltstack(&stack, nullptr);
    pthread_setspecific(key_, this);

    const int signal = sigsetjmp(escape_, 1);
    if (signal == 0) function();

    pthread_setspecific(key_, nullptr);
    stack.ss_flags = SS_DISABLE;
    sigaltstack(&stack, nullptr);
    if (signal == 0) return "";
    if (signal == SIGFPE) return "integer division by zero";
    if (signal == SIGILL) return "illegal instruction";
    char text[64];
    snprintf(text, sizeof text, "illegal access to %p", address_);
    return text;
  }

 private:
  static constexpr int kSignals[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL};

  static void install() {
    pthread_key_create(&key_, nullptr);
    struct sigaction action = {};
    action.sa_sigaction = handle;
    action.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_RESTART;
    sigfillset(&action.sa_mask);
    for (int signal : kSignals) {
      sigaction(signal, nullptr, &go_handlers_[signal]);
      sigaction(signal, &action, nullptr);
    }
  }

  static void handle(int signal, siginfo_t* info, void* context) {
    auto* traps = static_cast<Traps*>(pthread_getspecific(key_));
    if (!traps) return go_handlers_[signal].sa_sigaction(signal, info, context);
    traps->address_ = info->si_addr;
    siglongjmp(traps->escape_, signal);
  }

  static inline pthread_key_t key_;
  static inline struct sigaction go_handlers_[NSIG];

  std::vector<char> handler_stack_ = std::vector<char>(128 << 10);
  sigjmp_buf escape_;
  void* volatile address_ = nullptr;
};

}  // namespace emulator
