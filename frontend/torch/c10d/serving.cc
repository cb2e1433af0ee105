// What inference engines need beyond torch.distributed's calls.
#include "backend.h"

namespace shoal {

void Backend::sum_into(const Tensor& output, const Tensor& input) {
  Batch batch = group_->batch();
  batch.all_reduce(output, input, {});
  start(std::move(batch), {false, {}, std::nullopt, c10d::OpType::ALLREDUCE, "shoal:all_reduce"});
}

void Backend::register_tensor(const Tensor& tensor) {
  if (tensor.is_cpu() || !tensor.is_contiguous()) refuse("only a contiguous tensor on a GPU can be registered");
  registered_.push_back(tensor);  // under the GIL
  WithoutGil released;
  call(core().register_memory, group_->communicator(tensor.device()), tensor.mutable_data_ptr(), tensor.nbytes(),
       nullptr);
}

}  // namespace shoal
