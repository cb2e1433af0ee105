// The all-reduce of sparse tensors, which the core knows nothing of.
#ifndef SHOAL_TORCH_C10D_SPARSE_H
#define SHOAL_TORCH_C10D_SPARSE_H

#include "../group.h"

namespace shoal {

// Replaces a COO tensor with the coalesced sum or average of all ranks'. The host waits until it knows their lengths.
void all_reduce_sparse(Group& group, at::Tensor& tensor, const Reduction& reduction, Timeout timeout);

}  // namespace shoal

#endif
