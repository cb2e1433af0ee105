#include "flight_log.h"

#include <deque>

namespace shoal {
namespace {

struct Ring {
  std::mutex mutex;
  std::deque<std::shared_ptr<FlightEntry>> entries;
};

Ring& ring() {
  static auto* const all = new Ring;
  return *all;
}

FlightEntry::Tensors describe(at::TensorList tensors) {
  if (tensors.size() == 1) return {tensors[0].sizes().vec(), tensors[0].scalar_type()};
  int64_t count = 0;
  for (const auto& tensor : tensors) count += tensor.numel();
  return {{count}, tensors.empty() ? at::kByte : tensors[0].scalar_type()};
}

}  // namespace

void FlightEntry::launched(const c10::intrusive_ptr<Work>& work) {
  if (work && !on_gpu) work_ = c10::intrusive_ptr<c10d::Work>(work);
  launched_ = true;
}

// A group keeps its work until that has ended.
bool FlightEntry::is_completed() {
  if (!launched_) return false;
  auto work = work_.lock();
  return !work || (work->isCompleted() && work->isSuccess());
}

std::vector<std::shared_ptr<FlightEntry>> FlightLog::entries() {
  std::lock_guard lock(ring().mutex);
  return {ring().entries.begin(), ring().entries.end()};
}

std::shared_ptr<FlightEntry> FlightLog::add(c10d::Backend& backend, const Batch& batch, const Launch& launch) {
  if (batch.only_transfers() || std::string_view(launch.title) == "shoal:coalesced") return nullptr;
  auto entry = std::make_shared<FlightEntry>();
  auto options = backend.getBackendOptions();
  entry->group_name = backend.getGroupUid(), entry->group_description = backend.getGroupDesc();
  entry->title = launch.title, entry->on_gpu = !batch.device->is_cpu();
  entry->size = backend.getSize();
  entry->input = describe(batch.inputs.empty() ? batch.results : batch.inputs);
  entry->output = describe(batch.results.empty() ? batch.inputs : batch.results);
  entry->sequence = ++collectives_;
  entry->created_ns = std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count();
  entry->timeout_ms = options->timeout.count();
  std::call_once(naming_,
                 [&] { global_ranks_ = std::make_shared<std::vector<uint64_t>>(options->global_ranks_in_group); });
  entry->global_ranks = global_ranks_;

  std::lock_guard lock(ring().mutex);
  ring().entries.push_back(entry);
  while (ring().entries.size() > capacity) ring().entries.pop_front();
  return entry;
}

}  // namespace shoal
