#include "runtime.h"

#include <dlfcn.h>
#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdio>

#include "group.h"

namespace shoal {
namespace {

namespace py = pybind11;

constexpr int64_t kSignalPeriodNs = 50'000'000;
// By shoal_status.
constexpr const char* kKinds[] = {"ok",      "invalid", "closed", "mismatch", "rank_lost", "timeout",
                                  "aborted", "device",  "system", "forked",   "reentered"};
static_assert(std::size(kKinds) == SHOAL_REENTERED + 1);

const shoal_core* (*load_core)(int version, shoal_error* error);
std::atomic<pthread_t> main_thread;
std::atomic<std::thread::id> exiting_thread{};

// Only the main thread runs signal handlers, so no other needs the GIL while it waits.
bool handles_signals() { return pthread_equal(pthread_self(), main_thread.load(std::memory_order_relaxed)); }

std::string prefixed(const std::string& message) {
  return message.rfind("shoal: ", 0) == 0 ? message : "shoal: " + message;
}

void translate(std::exception_ptr thrown) {
  try {
    if (thrown) std::rethrow_exception(thrown);
  } catch (const Error& error) {
    std::string message = error.what();
    if (error.status == SHOAL_TIMEOUT) message += "\nTo wait longer, raise the timeout of the group or of the call.";
    auto text = py::reinterpret_steal<py::object>(PyUnicode_DecodeUTF8(message.data(), message.size(), "replace"));
    py::object type = py::module_::import("shoal._torch_error").attr("BackendError");
    PyErr_SetObject(type.ptr(), type(text, kKinds[error.status]).ptr());
  }
}

// Ends the groups after the program's own exit handlers, which may use them. Handlers that are older than this one run
// later, but Python drops none until all have run, and does that before it stops threads.
struct ExitHandler {
  ~ExitHandler() {
    if (!has_run) return;  // multiprocessing drops a forked child's handlers
    // After an uncaught exception the other ranks may be anywhere, so nothing waits for them.
    bool failed = PySys_GetObject("last_value");
    exiting_thread = std::this_thread::get_id();
    try {
      WithoutGil released;
      Group::end_all(failed);
    } catch (const std::exception& failure) {
      std::fprintf(stderr, "%s\n", prefixed(failure.what()).c_str());
    }
  }
  bool has_run = false;
};

}  // namespace

int64_t nanoseconds(Timeout timeout) {
  constexpr int64_t kLongestMs = (int64_t{1} << 62) / 1'000'000;
  return std::clamp<int64_t>(timeout.count(), 0, kLongestMs) * 1'000'000;
}

Error::Error(int status, const std::string& message) : std::runtime_error(prefixed(message)), status(status) {}

const shoal_core& core() {
  static const shoal_core* const loaded = [] {
    shoal_error error;
    const shoal_core* functions = load_core(SHOAL_CORE_VERSION, &error);
    if (!functions) throw Error(SHOAL_SYSTEM, error.message);
    return functions;
  }();
  return *loaded;
}

Wait::Wait(Timeout timeout, shoal_comm witness) : shoal_wait{}, witness_(witness) {
  timeout_ns = nanoseconds(timeout);
  if (handles_signals() || witness) keep_checking();
}

void Wait::keep_checking() {
  idle_ns = kSignalPeriodNs;
  idle_argument = this;
  idle = [](void* argument) {
    auto* wait = static_cast<Wait*>(argument);
    try {
      wait->check();
      return 0;
    } catch (...) {
      wait->raised_ = std::current_exception();
      return 1;
    }
  };
}

void Wait::check() {
  if (witness_) shoal::call(core().health, witness_);
  if (!handles_signals() || !Py_IsInitialized()) return;
  py::gil_scoped_acquire gil;
  if (PyErr_CheckSignals()) throw py::error_already_set();
}

bool uses_gpu() {
  py::gil_scoped_acquire gil;
  return py::module_::import("torch.cuda").attr("is_initialized")().cast<bool>();
}

bool is_capturing() {
  py::gil_scoped_acquire gil;
  return py::module_::import("torch.cuda").attr("is_current_stream_capturing")().cast<bool>();
}

void track_allocator() {
  int wanted = 0;
  attempt(core().wants_segments, &wanted);  // joining gives a bad setting's error to every rank
  if (!wanted) return;
  py::gil_scoped_acquire gil;
  py::module_::import("shoal._allocator").attr("track")();
}

void sleep_if_exiting() {
  std::thread::id exiting = exiting_thread;
  if (exiting == std::thread::id() || exiting == std::this_thread::get_id() || PyGILState_Check()) return;
  for (;;) pause();
}

WithoutGil::WithoutGil() {
  if (Py_IsInitialized() && PyGILState_Check()) state_ = PyEval_SaveThread();
}

WithoutGil::~WithoutGil() {
  if (state_) PyEval_RestoreThread(state_);
}

void start_runtime() {
  py::module_::import("shoal._torch_error");
  auto path = py::str(py::module_::import("shoal").attr("library_dir")()).cast<std::string>() + "/libshoal-python.so";
  void* loader = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  load_core = loader ? reinterpret_cast<decltype(load_core)>(dlsym(loader, "shoal_python_load_core")) : nullptr;
  if (!load_core) throw std::runtime_error(c10::str(dlerror(), "; install Shoal again, or run make in its checkout"));

  main_thread = py::module_::import("threading").attr("main_thread")().attr("ident").cast<pthread_t>();
  pthread_atfork(nullptr, nullptr, [] { main_thread = pthread_self(); });
  py::register_exception_translator(translate);
  py::cpp_function at_exit([handler = std::make_shared<ExitHandler>()] { handler->has_run = true; });
  py::module_::import("atexit").attr("register")(at_exit);
}

}  // namespace shoal
