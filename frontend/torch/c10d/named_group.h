// A process group that goes by its backend's name. PyTorch's own says "custom" for every plugin, as in DDP's log.
#ifndef SHOAL_TORCH_C10D_NAMED_GROUP_H
#define SHOAL_TORCH_C10D_NAMED_GROUP_H

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "backend.h"

namespace shoal {

// Its calls take the same way through PyTorch's dispatcher as any group's.
class NamedGroup final : public c10d::ProcessGroup {
 public:
  using ProcessGroup::ProcessGroup;

  // Takes the store and the device from the group that PyTorch has begun.
  static c10::intrusive_ptr<c10d::ProcessGroup> in_place_of(c10d::ProcessGroup& begun,
                                                            c10::intrusive_ptr<shoal::Backend> backend) {
    auto group = c10::make_intrusive<NamedGroup>(begun.getStore(), backend->getRank(), backend->getSize());
    group->setBoundDeviceId(begun.getBoundDeviceId());
    group->setDefaultBackend(CUSTOM);
    for (auto device : {c10::kCPU, c10::kCUDA}) group->setBackend(device, CUSTOM, backend);
    return group;
  }

  const std::string getBackendName() const override { return getDefaultBackend()->getBackendName(); }
};

}  // namespace shoal

#endif
