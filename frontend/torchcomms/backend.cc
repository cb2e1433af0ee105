#include "backend.h"

#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>
#include <comms/torchcomms/TorchCommFactory.hpp>
#include <comms/torchcomms/utils/Utils.hpp>
#include <cstdlib>
#include <set>

namespace shoal::torchcomms {
namespace {

int gpu_count() {
  return c10::impl::hasDeviceGuardImpl(at::kCUDA) ? c10::impl::VirtualGuardImpl(at::kCUDA).deviceCount() : 0;
}

// PyTorch calls AMD's GPUs cuda too, and can make no tensor on the device hip.
at::Device choose_gpu(at::Device named) {
  int count = gpu_count(), index = named.index();
  if (count == 0) refuse("the device is ", named, ", but PyTorch finds no GPU; use cpu");
  if (index >= count) refuse("the device is ", named, ", but PyTorch finds ", count, " GPUs; use a lower index");
  if (index < 0) index = tc::env_to_value<int>("LOCAL_RANK", -1);
  if (index < 0) {
    try {
      index = tc::query_ranksize().first;
    } catch (const std::runtime_error&) {  // a rank that awaits reconfigure needs no launcher
      return c10::impl::VirtualGuardImpl(at::kCUDA).getDevice();
    }
  }
  return {at::kCUDA, c10::DeviceIndex(index % count)};
}

bool is_idle(Group& group, c10::Device device) {
  int idle = 0;
  return attempt(core().idle, group.communicator(device), &idle) == SHOAL_OK && idle;
}

}  // namespace

// Closing waits for threads that may need the GIL, and must come before registered memory is freed.
Backend::~Backend() {
  WithoutGil released;
  try {
    if (group_) group_->close();
  } catch (const std::exception& error) {
    attempt(core().log, SHOAL_LOG_WARN, "INIT", error.what());
  }
  group_.reset();
}

void Backend::init(at::Device device, const std::string& name, const tc::CommOptions& options) {
  if (!device.is_cpu() && !device.is_cuda() && !device.is_hip()) {
    refuse("the device is ", device, "; use cpu, cuda or hip");
  }
  // Any memory can be a window, and a MemPool takes None for PyTorch's own allocator.
  tc::TorchCommFactory::get().register_allocator_factory(backend_name_, [] { return nullptr; });
  // torch.distributed, which gives this hint, asks for a GPU's communicator even where there is none, and may not know
  // the device yet. The first tensor then tells it.
  bool undecided = device.is_cuda() && !device.has_index() && options.hints.count("persistent_store");
  connects_at_once_ = !device.is_cpu() && !undecided;
  configure(connects_at_once_ ? choose_gpu(device) : device, name, options);
  // Programs that were written for RCCL's backends count on this.
  if (connects_at_once_ && (device.is_hip() || backend_name_ != "shoal")) {
    c10::impl::VirtualGuardImpl(at::kCUDA).setDevice(device_);
  }
  if (options.enable_reconfigure) {
    init_handle_.emplace(options);
  } else {
    join(launched_membership(options), options.timeout);
  }
}

void Backend::configure(at::Device device, const std::string& name, const tc::CommOptions& options) {
  hinted_settings(options.hints);  // a bad hint is refused before any rank waits
  device_ = device;
  name_ = name;
  options_ = options;
}

void Backend::join(const Membership& membership, Timeout timeout) {
  auto joined = Group::join(with_prefix(name_, membership.store), membership.rank, membership.size, timeout,
                            hinted_settings(options_.hints), {name_, {}});
  if (connects_at_once_) joined->connect(device_);
  // reconfigure's timeout is for the joining alone, and the environment's wins over the options'.
  if (timeout != options_.timeout && !std::getenv("SHOAL_TIMEOUT")) joined->set_timeout(options_.timeout);
  registrations_.renew(*joined);
  has_run_abort_hooks_ = false;
  std::lock_guard lock(mutex_);
  group_.swap(joined);
  state_ = State::kOpen;
}

// Only the members meet, so a rank that passes no ranks holds up nobody.
std::shared_ptr<tc::TorchCommBackend> Backend::split(const std::vector<int>& ranks, const std::string& name,
                                                     const tc::CommOptions& options) {
  auto parent = group();
  if (ranks.empty()) return nullptr;
  std::set<int> members(ranks.begin(), ranks.end());
  if (members.size() != ranks.size() || *members.begin() < 0 || *members.rbegin() >= parent->size) {
    refuse("the split's ranks are [", c10::Join(", ", ranks), "]; name ranks from 0 to ", parent->size - 1,
           ", each once");
  }
  auto own = std::find(ranks.begin(), ranks.end(), parent->rank);
  if (own == ranks.end()) {
    refuse("Current rank ", parent->rank, " is not included in [", c10::Join(", ", ranks),
           "]; pass its own group's ranks, or none");
  }

  tc::CommOptions inherited = options;
  inherited.hints.insert(options_.hints.begin(), options_.hints.end());
  auto child = std::make_shared<Backend>(backend_name_, version_);
  child->connects_at_once_ = connects_at_once_;
  child->configure(device_, name, inherited);
  auto store = with_prefix(c10::str("split from ", ranks.front()), parent->store);
  child->join({store, int(own - ranks.begin()), int(ranks.size())}, options.timeout);
  return child;
}

// torch.distributed finalizes twice.
void Backend::finalize() {
  if (state_.exchange(State::kFinalized) == State::kFinalized) return;
  if (group_) group_->close();
  persistent_outputs_.clear();
  registrations_.clear();
}

void Backend::setTimeout(Timeout timeout) {
  if (timeout.count() <= 0) refuse("the timeout is ", timeout.count(), " ms; use one above zero");
  options_.timeout = timeout;
  if (state_ == State::kOpen) group()->set_timeout(timeout);
}

void Backend::setHints(Hints hints) { compression_ = hinted_compression(hints).value_or(SHOAL_COMPRESS_DEFAULT); }

bool Backend::isInitialized() const { return state_ == State::kOpen; }

bool Backend::isAborted() const {
  if (state_ != State::kOpen) return state_ == State::kAborted;
  try {
    latest_group()->check();
    return false;
  } catch (const Error&) {
    return true;
  }
}

void Backend::abort() {
  std::unique_lock lock(mutex_);
  State open = State::kOpen;
  if (!state_.compare_exchange_strong(open, State::kAborted)) return;
  auto aborted = group_;
  lock.unlock();
  aborted->abort();
}

std::string Backend::getInitHandle() const {
  if (!init_handle_) refuse("getInitHandle not implemented unless new_comm is given enable_reconfigure=True");
  return init_handle_->text();
}

WorkPointer Backend::reconfigure(const tc::ReconfigureOptions& options) {
  if (!init_handle_) refuse("reconfigure not implemented unless new_comm is given enable_reconfigure=True");
  if (state_ == State::kFinalized) throw Error(SHOAL_CLOSED, "the communicator is finalized; make a new one");
  Timeout timeout = options.timeout.value_or(options_.timeout);
  hinted_settings(options.hints);
  Membership membership = init_handle_->membership(options, timeout);

  for (const auto& [key, value] : options.hints) options_.hints[key] = value;
  leave();
  join(membership, timeout);
  return c10::make_intrusive<tc::TorchWorkCompleted>();
}

// An abort would fail a peer that is still ending the last call. But calls that are under way here may never end.
void Backend::leave() {
  if (state_ != State::kOpen) return;
  auto gpu = group_->device();
  if (isAborted() || !is_idle(*group_, at::kCPU) || (gpu && !is_idle(*group_, *gpu))) return abort();
  state_ = State::kAwaitingMembers;
  group_->close();
}

void Backend::tensor_deregister(const Tensor& tensor) {
  registrations_.remove(isInitialized() ? latest_group().get() : nullptr, tensor);
}

std::shared_ptr<Group> Backend::group() const {
  switch (state_) {
    case State::kAwaitingMembers:
      refuse("the communicator has no members; call reconfigure first");
    case State::kAborted:
      throw Error(SHOAL_ABORTED,
                  c10::str("the communicator was aborted; ", init_handle_ ? "call reconfigure" : "make a new one"));
    case State::kFinalized:
      throw Error(SHOAL_CLOSED, "the communicator is finalized; make a new one");
    case State::kOpen:
      break;
  }
  return latest_group();
}

std::shared_ptr<Group> Backend::latest_group() const {
  std::lock_guard lock(mutex_);
  if (!group_) refuse("the communicator has no members; call reconfigure first");
  return group_;
}

// The process goes on, but the hooks are where Torchcomms' flight recorder writes its dump.
void Backend::note_failure(const Error& error) {
  bool asked_for = error.status == SHOAL_INVALID || state_ != State::kOpen;
  if (!asked_for && !has_run_abort_hooks_.exchange(true)) runAbortHooks();
}

}  // namespace shoal::torchcomms
