#include "profiling.h"

#include <cstring>
#include <torch/csrc/distributed/c10d/ParamCommsUtils.hpp>

namespace shoal {
namespace {

int64_t elements(at::TensorList tensors) {
  int64_t count = 0;
  for (const auto& tensor : tensors) count += tensor.numel();
  return count;
}

// Returns the first of a group's global ranks and the step between them, which is -1 if they are uneven.
std::pair<int, int> progression(const std::vector<uint64_t>& ranks) {
  if (ranks.empty()) return {0, 1};
  int step = ranks.size() > 1 ? ranks[1] - ranks[0] : 0;
  for (size_t i = 1; i < ranks.size(); i++) {
    if (static_cast<int>(ranks[i] - ranks[i - 1]) != step) return {ranks[0], -1};
  }
  return {ranks[0], step};
}

}  // namespace

c10::intrusive_ptr<Work> launch_profiled(c10d::Backend& backend, Group& group, Batch batch, const Launch& launch) {
  std::vector<at::Tensor> inputs = at::TensorList(batch.inputs).vec(), outputs = at::TensorList(batch.results).vec();
  at::ScalarType type = !inputs.empty()    ? inputs[0].scalar_type()
                        : !outputs.empty() ? outputs[0].scalar_type()
                                           : at::kByte;
  auto sequence = std::make_tuple(static_cast<int64_t>(group.collectives() + 1), batch.only_transfers());
  auto names = std::make_tuple(backend.getGroupUid(), backend.getGroupDesc());
  std::string collective = std::strchr(launch.title, ':') + 1;
  std::pair<int, int> ranks = progression(backend.getBackendOptions()->global_ranks_in_group);
  RECORD_PARAM_COMMS_DATA(sequence, names, inputs, outputs, launch.peer.value_or(group.rank), collective.c_str(),
                          elements(inputs), elements(outputs), type, std::vector<int64_t>(), std::vector<int64_t>(),
                          ranks.first, ranks.second, group.size);
  return group.launch(std::move(batch), launch);
}

}  // namespace shoal
