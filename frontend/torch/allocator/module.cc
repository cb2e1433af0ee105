// Tells the core which segments PyTorch's caching allocator holds. What to register is for the core to decide.
//
// This is a module of its own, because only it needs the GPU's headers, and few programs need it.
#ifdef USE_ROCM
#include <c10/hip/HIPCachingAllocator.h>  // which keeps CUDA's names
#else
#include <c10/cuda/CUDACachingAllocator.h>
#endif
#include <dlfcn.h>
#include <pybind11/pybind11.h>

#include <mutex>
#include <stdexcept>
#include <vector>

extern "C" {
#include "../../core/core.h"
}

namespace {

namespace caching = c10::cuda::CUDACachingAllocator;
using c10::CachingDeviceAllocator::TraceEntry;

struct Change {
  bool added;
  size_t address, bytes;
  bool expandable;
  c10::MempoolId_t pool;
};

// The allocator calls it with its own lock, so this never takes the GIL, nor calls the allocator with mutex_.
class Tracker {
 public:
  explicit Tracker(const shoal_core& core) : core_(core) {}

  void start(caching::CUDAAllocator& allocator) {
    allocator.attachAllocatorTraceTracker([this](const TraceEntry& entry) { trace(entry); });
    auto segments = allocator.snapshot().segments;
    std::lock_guard lock(mutex_);
    for (const auto& s : segments) tell({true, s.address, s.total_size, s.is_expandable, s.owner_private_pool_id});
    for (const Change& change : early_) tell(change);
    started_ = true;
  }

 private:
  // SEGMENT_FREE comes before the free. SEGMENT_UNMAP comes after the allocator has let go, but before it goes on.
  void trace(const TraceEntry& entry) {
    auto action = entry.action_;
    bool added = action == TraceEntry::SEGMENT_ALLOC || action == TraceEntry::SEGMENT_MAP;
    if (!added && action != TraceEntry::SEGMENT_FREE && action != TraceEntry::SEGMENT_UNMAP) return;
    Change change{added, entry.addr_, entry.size_, action == TraceEntry::SEGMENT_MAP, entry.mempool_};
    {
      std::lock_guard lock(mutex_);
      if (!started_) return early_.push_back(change);  // the snapshot may be older
    }
    tell(change);
  }

  // These fail only where the core cannot be used at all, as in a forked child.
  void tell(const Change& change) const {
    shoal_error error;
    void* address = reinterpret_cast<void*>(change.address);
    int kind = change.expandable ? SHOAL_SEGMENT_EXPANDABLE : SHOAL_SEGMENT_ORDINARY;
    if (change.pool != c10::MempoolId_t{}) kind = SHOAL_SEGMENT_PRIVATE;
    if (change.added) {
      core_.add_segment(address, change.bytes, kind, &error);
    } else {
      core_.remove_segment(address, change.bytes, &error);
    }
  }

  const shoal_core& core_;
  std::mutex mutex_;
  std::vector<Change> early_;
  bool started_ = false;
};

const shoal_core& loaded_core() {
  void* library = dlopen("libshoal-core.so", RTLD_NOW | RTLD_NOLOAD);
  void* functions = library ? dlsym(library, "shoal_core_functions") : nullptr;
  if (!functions) throw std::logic_error("the allocator is tracked before the core is loaded");
  return *static_cast<const shoal_core*>(functions);
}

// Other allocators do not say what they free.
bool track() {
  caching::CUDAAllocator& allocator = *caching::get();
  if (allocator.name() != "native") return false;
  static std::once_flag once;
  std::call_once(once, [&] { (new Tracker(loaded_core()))->start(allocator); });  // a tracker cannot be detached
  return true;
}

}  // namespace

PYBIND11_MODULE(shoal_allocator, module) {
  module.def("track", track, pybind11::call_guard<pybind11::gil_scoped_release>(),
             "Starts tracking, once PyTorch has initialised its GPUs. Returns whether this allocator can be tracked.");
}
