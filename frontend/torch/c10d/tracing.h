// What PyTorch's tools learn about a call, beyond the work's title.
#ifndef SHOAL_TORCH_C10D_TRACING_H
#define SHOAL_TORCH_C10D_TRACING_H

#include <ATen/record_function.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "../group.h"

namespace shoal {

class Tracer {
 public:
  Tracer(const c10d::Backend& backend, const c10d::Backend::Options& options) : backend_(backend), options_(options) {}

  bool is_on() const { return at::hasCallbacks(); }
  // As Group::launch.
  c10::intrusive_ptr<Work> launch(Group& group, Batch batch, const Launch& launch);

 private:
  const c10d::Backend& backend_;
  const c10d::Backend::Options& options_;
};

}  // namespace shoal

#endif
