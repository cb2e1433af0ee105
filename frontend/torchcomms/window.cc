#include "../torch/window.h"

#include "backend.h"

namespace shoal::torchcomms {

// It belongs to the members that the communicator had when its tensor was registered.
class Backend::Window final : public tc::TorchCommWindow {
 public:
  explicit Window(std::shared_ptr<Backend> backend) : backend_(std::move(backend)) {
    window_.emplace(backend_->group());
  }

  void tensor_register(const Tensor& tensor, bool owning) override {
    if (auto group = backend_->group(); group != window_->group) window_.emplace(std::move(group));
    window_->open(tensor, owning);
    win_size_ = tensor.nbytes();
    buf_tensor_ = owning ? std::optional(tensor) : std::nullopt;
    buf_dtype_ = tensor.scalar_type(), buf_device_ = tensor.device(), buf_shape_ = tensor.sizes().vec();
  }

  void tensor_deregister() override {
    win_size_ = 0;
    buf_tensor_.reset();
    current().close();
  }

  std::shared_ptr<tc::TorchCommWindow> clone() override {
    return backend_->new_window(buf_tensor_ ? std::optional(buf_tensor_->clone()) : std::nullopt);
  }

  WorkPointer put(const Tensor& tensor, int peer, size_t offset, bool async_op,
                  const tc::PutOptions& options) override {
    return start(current().put(tensor, peer, offset), async_op, options.timeout, "shoal:put");
  }
  WorkPointer signal(int peer, bool async_op, const tc::SignalOptions& options) override {
    return start(current().signal(peer), async_op, options.timeout, "shoal:signal");
  }
  WorkPointer wait_signal(int peer, bool async_op, const tc::WaitSignalOptions& options) override {
    return start(current().wait_signal(peer), async_op, options.timeout, "shoal:wait_signal");
  }

  Tensor map_remote_tensor(int rank) override { return current().map(rank); }
  std::shared_ptr<tc::TorchCommWindowAttr> get_attr(int rank) override {
    using Access = tc::TorchCommWinAccessType;
    auto access = current().reaches(rank) ? Access::WIN_ACCESS_TYPE_UNIFIED : Access::WIN_ACCESS_TYPE_SEPARATE;
    return std::make_shared<tc::TorchCommWindowAttr>(tc::TorchCommWindowAttr{access});
  }

 private:
  shoal::Window& current() {
    if (backend_->group() != window_->group) refuse("reconfigure has closed the window; call tensor_register again");
    return *window_;
  }

  WorkPointer start(Batch batch, bool async_op, Timeout timeout, const char* title) {
    return backend_->start(*window_->group, std::move(batch),
                           {.asynchronous = async_op, .timeout = timeout, .title = title});
  }

  const std::shared_ptr<Backend> backend_;
  std::optional<shoal::Window> window_;
};

std::shared_ptr<tc::TorchCommWindow> Backend::new_window(const std::optional<Tensor>& tensor) {
  auto window = std::make_shared<Window>(shared_from_this());
  if (tensor) window->tensor_register(*tensor, true);
  return window;
}

}  // namespace shoal::torchcomms
