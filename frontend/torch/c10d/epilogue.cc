// The all-reduce with a residual and RMSNorm. The core checks lengths, limits and overlaps.
#include "backend.h"

namespace shoal {
namespace {

void check_like(const char* role, const at::Tensor& tensor, at::IntArrayRef shape, at::ScalarType type) {
  if (tensor.sizes() != shape || tensor.scalar_type() != type) {
    refuse(role, " is ", tensor.sizes(), " of ", tensor.scalar_type(), "; pass ", shape, " of ", type);
  }
}

// Returns how many of a row's elements share each scale.
int64_t group_of(const at::Tensor& scales, const at::Tensor& x) {
  int64_t hidden = x.size(-1), groups = scales.dim() == x.dim() ? scales.size(-1) : 0;
  if (groups < 1 || hidden % groups != 0 || scales.sizes().slice(0, x.dim() - 1) != x.sizes().slice(0, x.dim() - 1)) {
    refuse("scale_out is ", scales.sizes(), " and x ", x.sizes(),
           "; give it the shape of x, but with a last dimension that counts the groups in a row");
  }
  check_like("scale_out", scales, scales.sizes(), at::kFloat);
  return hidden / groups;
}

}  // namespace

void Batch::all_reduce_rms_norm(const RmsNorm& n) {
  const Tensor& x = n.x;
  if (x.dim() == 0 || x.is_complex()) refuse("x is ", x.sizes(), " of ", x.scalar_type(), "; pass rows of real floats");
  if (n.scale && n.scale_out) refuse("both scale and scale_out are given; pass one of the two");
  const at::ScalarType type = x.scalar_type(), out_type = n.out.scalar_type();
  const bool fnuz = out_type == at::kFloat8_e4m3fnuz, quantised = fnuz || out_type == at::kFloat8_e4m3fn;
  check_like("the normalised result", n.out, x.sizes(), quantised ? out_type : type);
  check_like("residual_out", n.residual_out, x.sizes(), type);
  check_like("weight", n.weight, x.size(-1), type);
  if (n.residual) check_like("residual", *n.residual, x.sizes(), type);
  if (n.scale) check_like("scale", *n.scale, n.scale->sizes(), at::kFloat);

  shoal_rms_norm& norm = *norms_.emplace_back(std::make_unique<shoal_rms_norm>());
  norm.hidden = x.size(-1), norm.epsilon = n.epsilon, norm.offset_weight = n.offset_weight;
  norm.out = output(n.out);
  void *sums = output(n.residual_out), *terms = input(x);
  norm.weight = input(n.weight);
  if (n.residual) norm.has_residual = 1, norm.residual = input(*n.residual);
  if (n.scale) norm.scaling = SHOAL_SCALE_GIVEN, norm.scales = input(*n.scale), norm.scale_count = n.scale->numel();
  if (n.scale_out) {
    norm.scaling = SHOAL_SCALES_WRITTEN, norm.group = group_of(*n.scale_out, x);
    norm.scales = output(*n.scale_out), norm.scale_count = n.scale_out->numel();
  }
  shoal_call& call = add_reduction(SHOAL_ALL_REDUCE, x, {}, sums, terms);
  norm.out_type = fnuz ? SHOAL_FLOAT8_E4M3_FNUZ : quantised ? SHOAL_FLOAT8_E4M3_OCP : call.type;
  call.norm = &norm;
}

void Backend::all_reduce_rms_norm(const Tensor& x, const std::optional<Tensor>& residual, const Tensor& weight,
                                  double epsilon, bool offset_weight, const std::optional<Tensor>& scale,
                                  const Tensor& out, const Tensor& residual_out,
                                  const std::optional<Tensor>& scale_out) {
  Batch batch = group_->batch();
  batch.all_reduce_rms_norm({x, weight, out, residual_out, residual, scale, scale_out, epsilon, offset_weight});
  start(std::move(batch), {false, {}, std::nullopt, c10d::OpType::ALLREDUCE, "shoal:all_reduce_rms_norm"});
}

}  // namespace shoal
