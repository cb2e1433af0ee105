// The process's latest collectives, for the dump that python/shoal/torch/_flight_recorder.py writes at a failure.
//
// PyTorch exports no way into its own recorder but a hook, which 2.11 lacks and whose entries its analyzer refuses.
#ifndef SHOAL_TORCH_C10D_FLIGHT_LOG_H
#define SHOAL_TORCH_C10D_FLIGHT_LOG_H

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "../work.h"

namespace shoal {

struct FlightEntry {
  // A list of tensors counts as one flat tensor.
  struct Tensors {
    std::vector<int64_t> sizes;
    at::ScalarType type;
  };

  // Follows the launch, unless that has thrown.
  void launched(const c10::intrusive_ptr<Work>& work);
  // On a GPU, whether the call was queued.
  bool is_completed();

  std::string group_name, group_description, title;
  std::shared_ptr<const std::vector<uint64_t>> global_ranks;  // empty for the default group
  int size;
  bool on_gpu;
  Tensors input, output;
  uint64_t sequence;
  int64_t created_ns, timeout_ms;

 private:
  std::atomic<bool> launched_ = false;
  c10::weak_intrusive_ptr<c10d::Work> work_{c10::intrusive_ptr<c10d::Work>()};
};

class FlightLog {
 public:
  // Zero, the default, turns all logs off.
  static inline std::atomic<size_t> capacity = 0;
  static std::vector<std::shared_ptr<FlightEntry>> entries();

  // Returns null for transfers and coalesced blocks, which the analyzer would take for mismatched collectives.
  std::shared_ptr<FlightEntry> add(c10d::Backend& backend, const Batch& batch, const Launch& launch);

 private:
  std::atomic<uint64_t> collectives_ = 0;
  std::once_flag naming_;
  std::shared_ptr<const std::vector<uint64_t>> global_ranks_;
};

}  // namespace shoal

#endif
