#include "experts.h"

#include <ATen/ops/empty.h>
#include <torch/csrc/utils/pybind.h>

#include "backend.h"

namespace shoal {
namespace {

int32_t expert_type(at::ScalarType type) {
  switch (type) {
    case at::kBFloat16:
      return SHOAL_BFLOAT16;
    case at::kHalf:
      return SHOAL_FLOAT16;
    case at::kFloat:
      return SHOAL_FLOAT32;
    case at::kFloat8_e4m3fn:
      return SHOAL_FLOAT8_E4M3_OCP;
    case at::kFloat8_e4m3fnuz:
      return SHOAL_FLOAT8_E4M3_FNUZ;
    case at::kInt:
      return SHOAL_INT32;
    case at::kLong:
      return SHOAL_INT64;
    default:
      refuse("dispatch and combine take no ", type,
             "; use bfloat16, float16 or float32, and int32 or int64 for experts");
  }
}

class Experts {
 public:
  using Tensor = at::Tensor;

  // `like` gives the type of the tokens, and the device.
  Experts(const Backend& backend, const Tensor& like, int64_t experts, int64_t top_k, int64_t hidden,
          int64_t max_tokens, int64_t max_rows)
      : group_(backend.group()),
        options_(like.options()),
        local_experts_(experts / backend.getSize()),
        config_{experts, top_k, hidden, max_tokens, max_rows, 0, expert_type(like.scalar_type())} {
    use([&](Communicator& comm, void*) {
      Wait wait(backend.group()->timeout());
      comm.call(wait, core().open_experts, comm.handle, &config_, &wait, &handle_);
    });
  }
  Experts(const Experts&) = delete;
  ~Experts() { attempt(core().forget_experts, handle_); }

  int64_t max_rows() const { return config_.max_rows; }
  int64_t routing_length() const { return config_.routing_length; }

  std::tuple<Tensor, Tensor, Tensor, Tensor> dispatch(Tensor tokens, Tensor ids, at::ScalarType type, bool zeroed) {
    shoal_expert_call call = call_of(SHOAL_DISPATCH);
    call.tokens = input("tokens", tokens, -1, config_.hidden);
    call.ids = input("expert IDs", ids, tokens.size(0), config_.top_k);
    int64_t scales_in_row = c10::isFloat8Type(type) ? config_.hidden / SHOAL_SCALED_LENGTH : 0;
    Tensor rows = output(call.rows, {config_.max_rows, config_.hidden}, type, zeroed);
    Tensor scales = output(call.scales, {config_.max_rows, scales_in_row}, at::kFloat, zeroed);
    Tensor counts = output(call.counts, {local_experts_}, at::kInt);
    Tensor routing = output(call.routing, {config_.routing_length}, at::kInt);
    run(call);
    return {rows, scales, counts, routing};
  }

  Tensor combine(Tensor outputs, std::optional<Tensor> weights, Tensor routing, int64_t count) {
    shoal_expert_call call = call_of(SHOAL_COMBINE);
    call.rows = input("outputs", outputs, -1, config_.hidden);
    if (weights) call.weights = input("weights", *weights, count, config_.top_k);
    call.routing = input("routing", routing);
    Tensor tokens = output(call.tokens, {count, config_.hidden}, options_.dtype().toScalarType());
    run(call);
    return tokens;
  }

  std::tuple<Tensor, Tensor> combine_gradient(Tensor gradient, Tensor outputs, std::optional<Tensor> weights,
                                              Tensor routing) {
    shoal_expert_call call = call_of(SHOAL_COMBINE_GRADIENT);
    call.tokens = input("gradient", gradient, -1, config_.hidden);
    call.outputs = input("outputs", outputs, -1, config_.hidden);
    bool has_weights = weights.has_value();
    if (!has_weights) weights = at::empty({gradient.size(0), config_.top_k}, options_.dtype(at::kFloat)).fill_(1);
    call.weights = input("weights", *weights, gradient.size(0), config_.top_k);
    call.routing = input("routing", routing);
    Tensor of_outputs = output(call.rows, outputs.sizes(), outputs.scalar_type(), true);
    Tensor of_weights = output(call.weight_gradients, weights->sizes(), at::kFloat);
    run(call);
    return {of_outputs, has_weights ? of_weights : of_weights.new_empty({0})};
  }

  void close() {
    use([&](Communicator& comm, void*) {
      Wait wait;
      if (handle_) comm.call(wait, core().close_experts, std::exchange(handle_, 0), &wait);
    });
  }

 private:
  static shoal_buffer describe(const Tensor& tensor) {
    return {tensor.data_ptr(), tensor.numel(), expert_type(tensor.scalar_type())};
  }

  // Replaces a tensor that is not dense and aligned by a copy. The core checks its type and its length.
  shoal_buffer input(const char* name, Tensor& tensor) const {
    if (tensor.device() != options_.device()) {
      refuse("the tensor of ", name, " is on ", tensor.device(), "; move it to the experts' ", options_.device());
    }
    if (!tensor.is_contiguous() || reinterpret_cast<uintptr_t>(tensor.data_ptr()) % 16 != 0) {
      tensor = tensor.clone(at::MemoryFormat::Contiguous);
    }
    return describe(tensor);
  }

  // The same for a matrix. A negative number of rows allows any.
  shoal_buffer input(const char* name, Tensor& tensor, int64_t rows, int64_t columns) const {
    if (tensor.dim() != 2 || tensor.size(1) != columns || (rows >= 0 && tensor.size(0) != rows)) {
      refuse("the tensor of ", name, " has the shape ", tensor.sizes(), "; give it the shape [",
             rows < 0 ? "n" : std::to_string(rows), ", ", columns, "]");
    }
    return input(name, tensor);
  }

  Tensor output(shoal_buffer& buffer, at::IntArrayRef shape, at::ScalarType type, bool zeroed = false) const {
    Tensor tensor = at::empty(shape, options_.dtype(type));
    if (zeroed) tensor.zero_();
    buffer = describe(tensor);
    return tensor;
  }

  shoal_expert_call call_of(int32_t kind) const {
    shoal_expert_call call{};
    call.experts = handle_;
    call.kind = kind;
    return call;
  }

  void run(shoal_expert_call& call) {
    use([&](Communicator& comm, void* stream) {
      Wait wait;
      call.stream = stream;
      comm.call(wait, core().run_experts, &call, &wait);
    });
  }

  void use(c10::function_ref<void(Communicator&, void*)> make_calls) const {
    std::shared_ptr<Group> group = group_.lock();
    if (!group) throw Error(SHOAL_CLOSED, "the experts' group has been destroyed; make new ones on another");
    group->use(options_.device(), make_calls);
  }

  const std::weak_ptr<Group> group_;  // whose store must not outlive it for the experts' sake
  const at::TensorOptions options_;
  const int64_t local_experts_;
  shoal_expert_config config_;
  shoal_experts handle_ = 0;
};

}  // namespace

void bind_experts(pybind11::module_& module) {
  namespace py = pybind11;
  py::call_guard<py::gil_scoped_release> released;
  py::class_<Experts>(module, "Experts")
      .def(py::init<const Backend&, const at::Tensor&, int64_t, int64_t, int64_t, int64_t, int64_t>(), released)
      .def_property_readonly("max_rows", &Experts::max_rows)
      .def_property_readonly("routing_length", &Experts::routing_length)
      .def("dispatch", &Experts::dispatch, released)
      .def("combine", &Experts::combine, released)
      .def("combine_gradient", &Experts::combine_gradient, released)
      .def("close", &Experts::close, released);
}

}  // namespace shoal
