#include "group.h"

#include <ATen/record_function.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>

#include "join_wait.h"

namespace shoal {
namespace {

struct OpenGroups {
  std::mutex mutex;
  std::vector<std::weak_ptr<Group>> groups;
};

// Never destroyed, since groups may outlive static objects.
OpenGroups& open_groups() {
  static auto* const open = new OpenGroups;
  return *open;
}

c10::Stream current_stream(c10::Device device) { return c10::impl::VirtualGuardImpl(device.type()).getStream(device); }

void address(Batch& batch, shoal_comm comm, int place, void* stream) {
  for (shoal_call& call : batch.calls) call.comm = comm, call.place = place, call.stream = stream;
}

}  // namespace

std::shared_ptr<Group> Group::join(c10::intrusive_ptr<c10d::Store> store, int rank, int size, Timeout timeout,
                                   Settings settings, Names names) {
  WithoutGil released;
  std::shared_ptr<Group> group(new Group(std::move(store), rank, size, timeout, std::move(settings), std::move(names)));
  auto& [mutex, groups] = open_groups();
  std::lock_guard lock(mutex);
  groups.erase(std::remove_if(groups.begin(), groups.end(), std::mem_fn(&std::weak_ptr<Group>::expired)), groups.end());
  groups.push_back(group);
  return group;
}

void Group::end_all(bool abort) {
  std::unique_lock lock(open_groups().mutex);
  auto groups = std::exchange(open_groups().groups, {});
  lock.unlock();
  std::exception_ptr failure;
  for (auto latest = groups.rbegin(); latest != groups.rend(); ++latest) {
    try {
      if (auto group = latest->lock()) abort ? group->abort() : group->close();
    } catch (...) {
      failure = std::current_exception();
      abort = true;
    }
  }
  if (failure) std::rethrow_exception(failure);
}

Group::Group(c10::intrusive_ptr<c10d::Store> store, int rank, int size, Timeout timeout, Settings settings, Names names)
    : store(std::move(store)),
      rank(rank),
      size(size),
      settings(std::move(settings)),
      timeout_(timeout),
      names_(std::move(names)) {
  host_->handle = join_communicator("host", rank, size, -1, names_);
}

Group::~Group() {
  try {
    close();
  } catch (const std::exception& failure) {
    TORCH_WARN(failure.what());
  }
}

// Each rank has its own key and removes it, because a store outlives groups, and their names return.
shoal_comm Group::join_communicator(const std::string& name, int own_rank, int ranks, int ordinal,
                                    const Names& names) const {
  Timeout timeout = timeout_;
  std::string timeout_setting = c10::str("SHOAL_TIMEOUT=", nanoseconds(timeout) / 1'000'000, "ms");
  std::vector<const char*> defaults;
  if (timeout > kNoTimeout) defaults.push_back(timeout_setting.c_str());
  for (const auto& setting : settings) defaults.push_back(setting.c_str());
  defaults.push_back(nullptr);
  shoal_membership membership{};
  membership.rank = own_rank, membership.size = ranks, membership.device = ordinal;
  membership.defaults = defaults.data();
  membership.name = names.group.c_str();
  membership.job_ranks = names.job_ranks.empty() ? nullptr : names.job_ranks.data();

  auto key = [&](int reader) { return c10::str("shoal/", name, "/", reader); };
  std::vector<std::string> offered;
  if (own_rank > 0) {
    // The host's communicator knows at once of a rank that will never come.
    membership.id = JoinWait(store, timeout, host_->handle).take_id(key(own_rank));
  } else if (ranks > 1) {  // alone, an ID would keep sockets open for ranks that never come
    call(core().new_id, &membership.id);
    std::vector<uint8_t> bytes(std::begin(membership.id.bytes), std::end(membership.id.bytes));
    for (int reader = 1; reader < ranks; reader++) store->set(offered.emplace_back(key(reader)), bytes);
  }
  shoal_comm handle;
  try {
    JoinWait wait(store, timeout, host_->handle);
    wait.call(core().join, &membership, &wait, &handle);
  } catch (...) {
    for (const auto& unread : offered) store->deleteKey(unread);
    throw;
  }
  return handle;
}

c10::intrusive_ptr<Work> Group::launch(Batch batch, const Launch& launch) {
  if (batch.calls.empty()) return c10::make_intrusive<Work>(std::move(batch), rank, Launch{}, collectives_);
  if (has_extensions_) review_extensions(nullptr);
  bool counts = !batch.only_transfers();
  uint64_t sequence = collectives_ + counts;
  auto work = batch.device->is_cpu() ? launch_on_host(batch, launch, sequence) : launch_on_gpu(batch, launch, sequence);
  if (counts) collectives_++;
  if (has_extensions_) review_extensions(work);
  return work;
}

std::chrono::nanoseconds Group::estimate(Batch batch) {
  if (batch.calls.empty()) return {};
  address(batch, communicator(*batch.device), batch.device->is_cpu() ? SHOAL_ON_HOST : SHOAL_ON_STREAM, nullptr);
  int64_t ns;
  call(core().estimate, batch.calls.data(), batch.calls.size(), &ns);
  return std::chrono::nanoseconds(ns);
}

// Handing work to Python, and waiting for it there, is a good part of a small call's cost.
bool Group::needs_work(const Launch& launch) const {
  return launch.asynchronous || launch.always_work || has_extensions_ || at::hasCallbacks();
}

c10::intrusive_ptr<Work> Group::launch_on_host(Batch& batch, const Launch& launch, uint64_t sequence) {
  address(batch, host_->handle, SHOAL_ON_HOST, nullptr);
  if (!launch.asynchronous) {
    c10::intrusive_ptr<Work> work;
    if (needs_work(launch)) work = c10::make_intrusive<Work>(std::move(batch), rank, launch, sequence);
    const Batch& made = work ? work->batch() : batch;
    Wait wait(launch.timeout);
    host_->call(wait, core().run, made.calls.data(), made.calls.size(), &wait);
    made.deliver();
    if (work) work->end_record();
    if (has_started_) reap();
    return work;
  }
  if (has_started_) reap();
  auto work = c10::make_intrusive<HostWork>(std::move(batch), rank, launch, sequence);
  const auto& calls = work->batch().calls;
  shoal_work handle;
  call(core().start, calls.data(), calls.size(), nanoseconds(launch.timeout), &handle);
  work->adopt(host_, handle);
  if (!handle) return work;
  std::lock_guard lock(mutex_);
  (work->batch().only_transfers() ? started_transfers_ : started_collectives_).push_back(work);
  has_started_ = true;
  return work;
}

// Forgets work that has ended. Collectives end in order. A transfer that has not goes to the back, and hides no other.
void Group::reap() {
  for (Started* started : {&started_collectives_, &started_transfers_}) {
    for (bool ended = true; ended;) {
      c10::intrusive_ptr<HostWork> first;
      std::unique_lock lock(mutex_);
      if (started->empty()) break;
      first = started->front();
      lock.unlock();
      ended = first->isCompleted();
      lock.lock();
      if (started->empty() || started->front() != first) break;  // another thread is reaping
      if (ended || started == &started_transfers_) started->pop_front();
      if (!ended && started == &started_transfers_) started->push_back(first);
      has_started_ = !started_collectives_.empty() || !started_transfers_.empty();
    }
  }
}

c10::intrusive_ptr<Work> Group::launch_on_gpu(Batch& batch, const Launch& launch, uint64_t sequence) {
  ByPairs pairs = by_pairs(batch, launch);
  auto gpu = pairs.gpus.empty() ? gpu_communicator(*batch.device, kWholeGroup) : pairs.gpus[0];
  c10::Stream current = current_stream(*batch.device), stream = launch.asynchronous ? gpu->side : current;
  void* native = stream.native_handle();
  address(batch, gpu->handle, SHOAL_ON_STREAM, native);

  c10::intrusive_ptr<StreamWork> work;
  if (needs_work(launch)) {
    work = c10::make_intrusive<StreamWork>(std::move(batch), rank, launch, sequence, gpu, current, stream);
  }
  Batch& queued = work ? work->batch() : batch;
  for (shoal_call& call : pairs.calls) call.place = SHOAL_ON_STREAM, call.stream = native;
  const auto& calls = pairs.calls.empty() ? queued.calls : pairs.calls;
  Wait wait;
  gpu->call(wait, core().run, calls.data(), calls.size(), &wait);
  gpu->latest = native;
  for (const auto& pair : pairs.gpus) pair->latest = native;
  if (queued.has_copies()) {
    c10::StreamGuard guard(stream);
    queued.deliver();
  }
  if (work) work->mark_end(), work->end_record();
  return work;
}

c10::intrusive_ptr<Work> Group::on_current_stream(Batch results) {
  c10::Stream current = current_stream(device().value());
  auto work = c10::make_intrusive<StreamWork>(std::move(results), rank, Launch{}, collectives_,
                                              gpu_communicator(current.device(), kWholeGroup), current, current);
  work->mark_end();
  return work;
}

std::shared_ptr<Group::GpuCommunicator> Group::gpu_communicator(c10::Device device, int peer) {
  auto find = [&]() -> std::shared_ptr<GpuCommunicator> {
    std::lock_guard lock(mutex_);
    if (device_ && device != *device_) {
      refuse("this group's rank ", rank, " uses ", *device_, "; make another group for ", device);
    }
    auto found = gpus_.find(peer);
    return found == gpus_.end() ? nullptr : found->second;
  };
  if (auto gpu = find()) return gpu;

  WithoutGil released;
  std::lock_guard joining(joining_);
  if (auto gpu = find()) return gpu;
  call(core().health, host_->handle);
  c10::DeviceGuard guard(device);
  if (is_capturing()) refuse("a group's first GPU call cannot be captured; make the call once before the capture");
  track_allocator();
  auto gpu = std::make_shared<GpuCommunicator>(
      peer, c10::impl::VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device, /*isHighPriority=*/true));
  if (peer == kWholeGroup) {
    gpu->handle = join_communicator("gpu", rank, size, device.index(), names());
  } else {
    std::string name = c10::str("gpu ", std::min(rank, peer), " ", std::max(rank, peer));
    gpu->handle = join_communicator(name, rank > peer, peer == rank ? 1 : 2, device.index(),
                                    names().of_pair(std::min(rank, peer), std::max(rank, peer)));
  }
  {
    std::lock_guard lock(mutex_);
    if (!closed_) {
      device_ = device;
      return gpus_[peer] = gpu;
    }
  }
  attempt(core().close, gpu->handle);
  throw Error(SHOAL_CLOSED, "the group was closed while it connected; destroy it after its last call");
}

std::vector<std::shared_ptr<Group::GpuCommunicator>> Group::gpu_communicators() const {
  std::vector<std::shared_ptr<GpuCommunicator>> all;
  std::lock_guard lock(mutex_);
  for (const auto& entry : gpus_) all.push_back(entry.second);
  return all;
}

std::vector<std::shared_ptr<Communicator>> Group::communicators() const {
  auto gpus = gpu_communicators();
  std::vector<std::shared_ptr<Communicator>> all(gpus.begin(), gpus.end());
  all.push_back(host_);
  return all;
}

// A pair's own stream is left out: its receive may be meant to end only after a barrier.
void Group::wait_for_gpu(Timeout timeout) {
  auto gpus = gpu_communicators();
  if (gpus.empty()) return;
  GpuCommunicator& first = *gpus[0];
  if (first.peer == kWholeGroup) first.wait_for_stream(first.latest, timeout);
  first.wait_for_stream(current_stream(first.side.device()).native_handle(), timeout);
  for (const auto& gpu : gpus) {
    Wait wait;
    gpu->call(wait, core().health, gpu->handle);
  }
}

void Group::connect(c10::Device device) {
  communicator(device);
  if (!device.is_cpu()) pairs_apart_ = false;
}

bool Group::is_connected() const {
  std::lock_guard lock(mutex_);
  return gpus_.count(kWholeGroup);
}

void Group::use(c10::Device device, c10::function_ref<void(Communicator&, void*)> make_calls) {
  if (device.is_cpu()) return make_calls(*host_, nullptr);
  auto gpu = gpu_communicator(device, kWholeGroup);
  void* stream = current_stream(device).native_handle();
  make_calls(*gpu, stream);
  gpu->latest = stream;
}

shoal_comm Group::communicator(c10::Device device) {
  if (device.is_cpu()) return host_->handle;
  return gpu_communicator(current_stream(device).device(), kWholeGroup)->handle;
}

std::optional<c10::Device> Group::device() const {
  std::lock_guard lock(mutex_);
  return device_;
}

Names Group::names() const {
  std::lock_guard lock(mutex_);
  return names_;
}

void Group::set_name(const std::string& name) {
  {
    std::lock_guard lock(mutex_);
    names_.group = name;
  }
  for (const auto& comm : communicators()) attempt(core().set_name, comm->handle, name.c_str());
}

void Group::check() {
  for (const auto& comm : communicators()) call(core().health, comm->handle);
}

// All ranks take their pairs in one order. Those that a failed resume did not reach are left for the next.
void Group::suspend() {
  for (const auto& gpu : gpu_communicators()) {
    Wait wait;
    gpu->call(wait, core().suspend, gpu->handle, &wait);
  }
}

void Group::resume() {
  for (const auto& gpu : gpu_communicators()) {
    Wait wait;
    shoal_gpu_memory_use use;
    call(core().gpu_memory, gpu->handle, &use);
    if (use.suspended) wait.call(core().resume, gpu->handle, &wait);
  }
}

shoal_gpu_memory_use Group::gpu_memory() const {
  shoal_gpu_memory_use total{}, use;
  for (const auto& gpu : gpu_communicators()) {
    call(core().gpu_memory, gpu->handle, &use);
    total.suspendable += use.suspendable, total.persistent += use.persistent, total.suspended |= use.suspended;
  }
  return total;
}

void Group::abort() {
  for (const auto& comm : communicators()) {
    comm->has_reported_failure = true;
    attempt(core().abort, comm->handle);
  }
  close();
}

void Group::close() {
  if (closed_.exchange(true)) return;
  WithoutGil released;
  std::unique_lock lock(mutex_);
  Started started = std::exchange(started_collectives_, {});
  for (auto& transfer : std::exchange(started_transfers_, {})) started.push_back(std::move(transfer));
  lock.unlock();

  // Only once the core is done with the tensors may `started` free them.
  auto closing = c10::make_scope_exit([&] {
    auto all = communicators();
    for (const auto& comm : all) attempt(core().close, comm->handle);
    for (const auto& comm : all) comm->completer.stop();
  });
  if (attempt(core().check_thread) != SHOAL_OK) return;  // in a forked child
  for (const auto& work : started) {
    try {
      if (!work->batch().only_receives()) work->wait();
    } catch (const Error&) {  // the work keeps it
    }
  }
  for (const auto& gpu : gpu_communicators()) {
    if (!gpu->has_reported_failure) gpu->wait_for_stream(gpu->latest, {});
  }
}

}  // namespace shoal
