// The backend's barriers, which meet on the host.
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/util/env.h>
#include <torch/csrc/utils/pybind.h>

#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>

#include "backend.h"
#include "named_group.h"

namespace shoal {
namespace {

bool has_context(int index) { return at::detail::getCUDAHooks().hasPrimaryContext(index); }

// Ranks that are willing cast a vote before a barrier, and count the votes after it. Others never touch the store.
class Ballot {
 public:
  Ballot(c10d::Store& store, std::string key) : store_(store), key_(std::move(key)) { store_.add(key_, 1); }
  Ballot(const Ballot&) = delete;
  ~Ballot() { count(); }

  int64_t count() {
    if (std::exchange(counted_, true)) return 0;
    try {
      int64_t state = store_.add(key_, kReader), votes = state % kReader;
      if (state / kReader == votes) store_.deleteKey(key_);
      return votes;
    } catch (const std::exception&) {  // its server has exited, and so was not willing
      return 0;
    }
  }

 private:
  static constexpr int64_t kReader = int64_t{1} << 32;
  c10d::Store& store_;
  const std::string key_;
  bool counted_ = false;
};

}  // namespace

// A rank keeps to one GPU, so a guess counts only if the process has used that GPU.
std::optional<c10::Device> Backend::gpu_for_barrier(const c10d::BarrierOptions& options) const {
  if (auto known = group_->device(); known || !uses_gpu()) return known;
  c10::impl::VirtualGuardImpl gpus(c10::kCUDA);
  int index = options.device_ids.empty() ? gpus.getDevice().index() : options.device_ids[0];
  if (options.device_ids.empty() && index == 0) {  // which is current in a program that never chooses
    const auto& global = options_->global_ranks_in_group;
    auto local = c10::utils::get_env("LOCAL_RANK");
    index = (local            ? std::strtoul(local->c_str(), nullptr, 10)
             : global.empty() ? rank_
                              : global[rank_]) %
            gpus.deviceCount();
  }
  if (index < 0 || index >= gpus.deviceCount() || !has_context(index)) return std::nullopt;
  return c10::Device(c10::kCUDA, index);
}

// In "cpu:shoal,cuda:nccl" it does not, nor in "cpu:shoal".
bool Backend::serves_gpu() const {
  if (replaces_gloo) return false;
  try {
    auto group = c10d::resolve_process_group(getGroupUid());
    if (group->getBackend(c10::kCUDA)->getBackendName() != getBackendName()) return false;
    if (!dynamic_cast<NamedGroup*>(group.get())) return true;
    pybind11::gil_scoped_acquire gil;
    auto config = pybind11::module_::import("torch.distributed").attr("get_backend_config")(group).cast<std::string>();
    return config.find("cuda:") != std::string::npos;
  } catch (const c10::Error&) {
    return false;
  }
}

// As with NCCL, a rank arrives only when its GPU has done what was queued. Programs also count on a barrier to connect
// the GPUs, so that some ranks can then batch transfers without the rest. It does so if every rank knows its GPU,
// and otherwise leaves such batches to connect their own pairs.
Backend::Result Backend::barrier(const c10d::BarrierOptions& options) {
  coalescing_.require_ended("a barrier");
  group_->wait_for_gpu(options.timeout);
  std::optional<c10::Device> gpu = group_->is_connected() ? std::nullopt : gpu_for_barrier(options);
  if (gpu && !group_->device() && !options.device_ids.empty()) {
    c10::impl::VirtualGuardImpl(c10::kCUDA).getStream(*gpu).synchronize();
  }
  std::optional<Ballot> ballot;
  if (gpu && !options.asyncOp && size_ > 1 && serves_gpu()) {
    ballot.emplace(*group_->store, c10::str("shoal/connect/", group_->collectives()));
  }
  auto work = issue(launch_of(options, c10d::OpType::BARRIER, "shoal:barrier"), [](Batch& b) { b.barrier(c10::kCPU); });
  if (ballot && ballot->count() == size_) group_->communicator(*gpu);
  group_->allow_partial_batches();
  return work;
}

// Every rank learns who did not come, where with Gloo only the first does.
void Backend::monitoredBarrier(const c10d::BarrierOptions& options, bool name_all) {
  coalescing_.require_ended("a barrier");
  Timeout timeout = options.timeout < kNoTimeout ? group_->timeout() : std::max(options.timeout, Timeout(1));
  try {
    issue({false, timeout, std::nullopt, c10d::OpType::BARRIER, "shoal:monitored_barrier"},
          [](Batch& batch) { batch.barrier(c10::kCPU); });
  } catch (const Error& error) {
    std::vector<int> missing(size_);
    int count = 0;
    attempt(core().culprits, group_->communicator(c10::kCPU), missing.data(), &count);
    if (count == 0) throw;
    missing.resize(name_all ? count : 1);
    throw Error(error.status, c10::str(name_all ? "Ranks " : "Rank ", c10::Join(", ", missing),
                                       " failed to pass monitoredBarrier in ", timeout.count(), " ms. Rank ", rank_,
                                       error.status == SHOAL_TIMEOUT ? " timed out" : " failed",
                                       " in monitoredBarrier: ", error.what()));
  }
}

}  // namespace shoal
