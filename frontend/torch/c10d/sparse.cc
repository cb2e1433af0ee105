#include "sparse.h"

#include <ATen/ATen.h>

namespace shoal {
namespace {

// Returns each rank's number of entries.
std::vector<int64_t> exchange_lengths(Group& group, const at::Tensor& own, const Launch& launch) {
  std::vector<int64_t> facts = {own._nnz(), own.sparse_dim()};
  facts.insert(facts.end(), own.sizes().begin(), own.sizes().end());
  at::Tensor mine = at::tensor(facts, at::kLong), all = mine.new_empty({group.size, mine.numel()});
  Batch batch = group.batch();
  batch.all_gather_single(all, mine);
  group.launch(std::move(batch), launch);

  std::vector<int64_t> lengths;
  for (int rank = 0; rank < group.size; rank++) {
    at::IntArrayRef theirs(all.const_data_ptr<int64_t>() + rank * facts.size(), facts.size());
    if (theirs.slice(1) != at::IntArrayRef(facts).slice(1)) {
      throw Error(SHOAL_MISMATCH, c10::str("rank ", rank, "'s sparse tensor is ", theirs.slice(2), " with ", theirs[1],
                                           " sparse dimensions, and rank ", group.rank, "'s is ", own.sizes(), " with ",
                                           own.sparse_dim(), "; give all ranks one shape"));
    }
    lengths.push_back(theirs[0]);
  }
  return lengths;
}

// Adds the gathering of every rank's rows to the batch.
at::Tensor gather_rows(Batch& batch, const at::Tensor& own, const std::vector<int64_t>& lengths) {
  std::vector<int64_t> shape = own.sizes().vec();
  shape[0] = c10::sum_integers(lengths);
  at::Tensor all = own.new_empty(shape);
  batch.all_gather(all.split_with_sizes(lengths), own);
  return all;
}

}  // namespace

void all_reduce_sparse(Group& group, at::Tensor& tensor, const Reduction& reduction, Timeout timeout) {
  bool averages = reduction.op == SHOAL_AVG && (tensor.is_floating_point() || tensor.is_complex());
  if ((reduction.op != SHOAL_SUM && !averages) || !std::holds_alternative<std::monostate>(reduction.factor)) {
    refuse("sparse tensors can only be summed, or averaged if they hold floats; pass a dense tensor");
  }
  at::AutoDispatchBelowADInplaceOrView unseen;
  Launch launch;
  launch.asynchronous = false, launch.timeout = timeout;
  at::Tensor own = tensor.coalesce();
  std::vector<int64_t> lengths = exchange_lengths(group, own, launch);

  Batch batch = group.batch();
  at::Tensor indices = gather_rows(batch, own._indices().t(), lengths);
  at::Tensor values = gather_rows(batch, own._values(), lengths);
  group.launch(std::move(batch), launch);
  at::Tensor sum = at::_sparse_coo_tensor_unsafe(indices.t(), values, own.sizes(), own.options()).coalesce();
  if (averages) sum._values().div_(group.size);
  tensor.copy_(sum);
}

}  // namespace shoal
