// Turns collectives on tensors into the core's calls, for both kinds of memory.
#ifndef SHOAL_TORCH_BATCH_H
#define SHOAL_TORCH_BATCH_H

#include <ATen/core/Tensor.h>
#include <c10/util/SmallVector.h>

#include <memory>
#include <optional>
#include <utility>
#include <variant>
#include <vector>

#include "runtime.h"

namespace shoal {

struct Reduction {
  int op = SHOAL_SUM;
  // What a sum first multiplies this rank's elements by.
  std::variant<std::monostate, double, at::Tensor> factor = {};
};

// The arguments of shoal.torch.all_reduce_rms_norm.
struct RmsNorm {
  const at::Tensor &x, &weight, &out, &residual_out;
  const std::optional<at::Tensor>&residual, &scale, &scale_out;
  double epsilon;
  bool offset_weight;
};

// Calls that start together, what they need kept alive, and what is left to do when they end.
//
// The core takes flat memory. A strided tensor, or a list of tensors that do not lie end to end, goes through a flat
// copy, which is made on the current stream. After an exception the batch must be dropped.
class Batch {
 public:
  using Tensor = at::Tensor;
  using Tensors = at::TensorList;

  Batch(int rank, int size) : rank_(rank), size_(size) {}
  Batch(Batch&&) = default;
  Batch& operator=(Batch&&) = default;

  void all_reduce(const Tensor& tensor, const Reduction& reduction);
  void all_reduce(const Tensor& output, const Tensor& input, const Reduction& reduction);
  void all_reduce_rms_norm(const RmsNorm& arguments);
  void reduce(const Tensor& tensor, int64_t root, const Reduction& reduction);
  void broadcast(const Tensor& tensor, int64_t root);
  // The lists of these three may have parts of different lengths.
  void all_gather(Tensors outputs, const Tensor& input);
  void reduce_scatter(const Tensor& output, Tensors inputs, const Reduction& reduction);
  void all_to_all(Tensors outputs, Tensors inputs);
  void all_gather_single(const Tensor& output, const Tensor& input);
  void reduce_scatter_single(const Tensor& output, const Tensor& input, const Reduction& reduction);
  // Without split sizes the parts are equal.
  void all_to_all_single(const Tensor& output, const Tensor& input, at::IntArrayRef output_rows = {},
                         at::IntArrayRef input_rows = {});
  // The split sizes are int64 tensors beside the data, which a GPU reads only when the call runs.
  void all_to_all_dynamic(const Tensor& output, const Tensor& input, const Tensor& output_rows,
                          const Tensor& input_rows);
  // Only the root's outputs, or inputs, are looked at.
  void gather(Tensors outputs, const Tensor& input, int64_t root);
  void gather_single(const Tensor& output, const Tensor& input, int64_t root);
  void scatter(const Tensor& output, Tensors inputs, int64_t root);
  // On a GPU tags are ignored, as they are by NCCL. On the CPU a receive's peer may be SHOAL_ANY_RANK.
  void send(const Tensor& tensor, int64_t peer, int tag = 0);
  void recv(const Tensor& tensor, int64_t peer, int tag = 0);
  void barrier(c10::Device where);
  // The offset counts elements of the tensor's type.
  void put(const Tensor& tensor, int64_t peer, shoal_window window, int64_t offset);
  // The kind is SHOAL_SIGNAL or SHOAL_WAIT_SIGNAL.
  void signal(int kind, c10::Device where, int64_t peer, int counter);

  // Copies results to where they belong, once the calls have ended or on their stream.
  void deliver() const;
  // Lets go of all tensors but the results, once the calls and their copies need them no more.
  void release_inputs();
  bool has_copies() const { return !copies_.empty(); }
  // One-sided calls count as transfers, and their waits as receives.
  bool only_transfers() const;
  bool only_receives() const;
  // The sender of a lone receive that has ended.
  int source_rank() const;

  int compression = SHOAL_COMPRESS_DEFAULT;  // of the calls that are added from now on
  std::optional<c10::Device> device;
  c10::SmallVector<shoal_call, 1> calls;  // all but their comm, place and stream
  c10::SmallVector<Tensor, 1> inputs, results;
  c10::SmallVector<Tensor, 1> staged;  // the flat copies and the factors

 private:
  using Counts = std::vector<int64_t>;

  shoal_call& add(int collective, void* dst, const void* src, int64_t root = 0);
  shoal_call& add_move(int collective, const Tensor& part, void* dst, const void* src, int64_t root = 0);
  shoal_call& add_reduction(int collective, const Tensor& part, const Reduction& reduction, void* dst, const void* src,
                            int64_t root = 0);
  void add_exchange(const Tensor& model, void* dst, Tensors parts, Counts received, Counts sent);
  void set_factor(shoal_call& call, const Reduction& reduction, const Tensor& model);
  const int64_t* keep(Counts counts, const Tensor& model);

  void place(c10::Device where);
  bool is_flat(Tensors tensors);
  void* stage(Tensors tensors, bool read, bool written);
  void* input(Tensors tensors);
  void* output(Tensors tensors, bool read = false);

  void check_length(const std::string& role, size_t length) const;
  void check_whole(const char* role, const Tensor& whole, const Tensor& part) const;
  void check_even(const char* role, Tensors tensors, const Tensor& own) const;
  Counts counts(const char* role, Tensors tensors, const Tensor& own) const;
  Counts split(const char* role, const Tensor& tensor, at::IntArrayRef rows) const;

  int rank_, size_;
  std::vector<std::pair<Tensor, Tensor>> copies_;  // to, from
  // The calls point into these, so they stay in place when the batch moves.
  std::vector<Counts> layouts_;
  std::vector<std::unique_ptr<shoal_rms_norm>> norms_;
  std::unique_ptr<int32_t> source_;
};

}  // namespace shoal

#endif
