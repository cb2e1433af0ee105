// What the translation layer needs of its process: the core, and the Python interpreter that loaded it.
//
// The layer is compiled into each extension module that uses it, by python/shoal/_extension.py.
#ifndef SHOAL_TORCH_RUNTIME_H
#define SHOAL_TORCH_RUNTIME_H

#include <c10/util/StringUtil.h>
#include <pybind11/pybind11.h>

#include <chrono>
#include <exception>
#include <stdexcept>
#include <string>

extern "C" {
#include "../core/core.h"
}

namespace shoal {

// Zero or less means none, as in PyTorch.
using Timeout = std::chrono::milliseconds;

int64_t nanoseconds(Timeout timeout);

// Python sees it as shoal.Error.
class Error : public std::runtime_error {
 public:
  Error(int status, const std::string& message);
  const int status;  // a shoal_status
};

template <typename... Words>
[[noreturn]] void refuse(const Words&... words) {
  throw Error(SHOAL_INVALID, c10::str(words...));
}

// Loads the core at the first call.
const shoal_core& core();

// Calls a function of the core, and throws its failure: call(core().abort, comm).
template <typename Function, typename... Arguments>
void call(Function function, Arguments... arguments) {
  shoal_error error;
  if (int status = function(arguments..., &error)) throw Error(status, error.message);
}

// As call, but returns the status.
template <typename Function, typename... Arguments>
int attempt(Function function, Arguments... arguments) {
  shoal_error error;
  return function(arguments..., &error);
}

// A wait in the core, during which the main thread runs Python's signal handlers. One that raises ends the wait.
class Wait : public shoal_wait {
 public:
  // It also ends if the witness, another communicator, fails.
  explicit Wait(Timeout timeout = {}, shoal_comm witness = 0);
  Wait(const Wait&) = delete;
  virtual ~Wait() = default;

  // Throws what would end the wait.
  virtual void check();

  // As shoal::call, for a function that is given this wait. What ended it comes before the core's failure.
  template <typename Function, typename... Arguments>
  void call(Function function, Arguments... arguments) {
    shoal_error error;
    int status = function(arguments..., &error);
    if (raised_) std::rethrow_exception(raised_);
    if (status) throw Error(status, error.message);
  }

 protected:
  // Has the core call check, whatever the thread.
  void keep_checking();

 private:
  shoal_comm witness_;
  std::exception_ptr raised_;
};

// Whether PyTorch has begun to use a GPU. It takes the GIL, and does not start the driver.
bool uses_gpu();

// Whether the current stream is being captured in a graph. It takes the GIL.
bool is_capturing();

// Has PyTorch's allocator announce its segments to the core, if the settings ask for that. It then takes the GIL.
void track_allocator();

// Never returns to a daemon thread once Python's exit is ending the groups. Python would kill the thread when it takes
// the GIL back, and in the midst of C++ that aborts the process.
void sleep_if_exiting();

// Releases the GIL if this thread has it.
class WithoutGil {
 public:
  WithoutGil();
  WithoutGil(const WithoutGil&) = delete;
  ~WithoutGil();

 private:
  PyThreadState* state_ = nullptr;
};

// A module's first step. It finds the core, translates errors, and has open groups closed when Python exits.
void start_runtime();

}  // namespace shoal

#endif
