// What PyTorch's profiler learns about a call, beyond the work's title.
#ifndef SHOAL_TORCH_C10D_PROFILING_H
#define SHOAL_TORCH_C10D_PROFILING_H

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "../group.h"

namespace shoal {

// As Group::launch, inside the record_param_comms event where tools that read traces find a call's sizes and group.
c10::intrusive_ptr<Work> launch_profiled(c10d::Backend& backend, Group& group, Batch batch, const Launch& launch);

}  // namespace shoal

#endif
