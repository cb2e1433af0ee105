#include "registrations.h"

namespace shoal::torchcomms {

void Registrations::add(Group& group, const at::Tensor& tensor) {
  if (tensor.layout() != at::kStrided || !tensor.is_contiguous()) {
    refuse("only a contiguous tensor can be registered; register the one that this is a view of");
  }
  Range range{tensor.data_ptr(), tensor.nbytes()};
  auto entry = entries_.find(range);
  if (entry == entries_.end()) {
    entry = entries_.emplace(range, Entry{tensor.storage(), map(group, tensor.device(), range)}).first;
  }
  ++entry->second.uses;
}

void Registrations::remove(Group* group, const at::Tensor& tensor) {
  auto found = entries_.find({tensor.data_ptr(), tensor.nbytes()});
  if (found == entries_.end()) refuse("the tensor is not registered; pass one that tensor_register was given, once");
  if (--found->second.uses > 0) return;
  // After a failure the entry stays, and keeps the memory until the group is closed.
  if (shoal_registration handle = std::exchange(found->second.handle, 0); handle && group) {
    call(core().deregister_memory, group->communicator(tensor.device()), handle);
  }
  entries_.erase(found);
}

void Registrations::renew(Group& group) {
  std::erase_if(entries_, [](const auto& entry) { return entry.second.uses <= 0; });
  for (auto& [range, entry] : entries_) entry.handle = map(group, entry.storage.device(), range);
}

shoal_registration Registrations::map(Group& group, c10::Device device, Range range) {
  shoal_registration handle = 0;
  if (!device.is_cpu() && range.second > 0) {
    call(core().register_memory, group.communicator(device), range.first, range.second, &handle);
  }
  return handle;
}

}  // namespace shoal::torchcomms
