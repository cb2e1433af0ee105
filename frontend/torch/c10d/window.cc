// The windows of torch.distributed, which PyTorch has from version 2.14.
#include "../window.h"

#include "backend.h"

#ifdef C10D_BACKEND_HAS_WINDOW
namespace shoal {

class Backend::Window final : public c10d::Window {
 public:
  explicit Window(c10::intrusive_ptr<Backend> backend) : backend_(std::move(backend)), window_(backend_->group_) {}

  void tensor_register(const Tensor& tensor, bool owning) override { window_.open(tensor, owning); }
  void tensor_deregister() override { window_.close(); }

  Result put(const Tensor& tensor, int64_t peer, int64_t offset, bool later, const c10d::PutOptions& options) override {
    return start(window_.put(tensor, peer, offset), later, options.timeout, "shoal:put");
  }
  Result signal(int64_t peer, bool later, const c10d::SignalOptions& options) override {
    return start(window_.signal(peer), later, options.timeout, "shoal:signal");
  }
  Result wait_signal(int64_t peer, bool later, const c10d::WaitSignalOptions& options) override {
    return start(window_.wait_signal(peer), later, options.timeout, "shoal:wait_signal");
  }

  Tensor map_remote_tensor(int64_t rank) override { return window_.map(rank); }
  c10d::WindowAttr get_attr(int64_t rank) override {
    return {window_.reaches(rank) ? c10d::WindowAccessType::UNIFIED : c10d::WindowAccessType::SEPARATE};
  }

 private:
  // Programs wait for the work of a blocking call too.
  Result start(Batch batch, bool later, Timeout timeout, const char* title) {
    return backend_->start(std::move(batch), {later, timeout, std::nullopt, c10d::OpType::UNKNOWN, title, true});
  }

  const c10::intrusive_ptr<Backend> backend_;
  shoal::Window window_;
};

c10::intrusive_ptr<c10d::Window> Backend::new_window(const std::optional<Tensor>& tensor) {
  auto window = c10::make_intrusive<Window>(c10::intrusive_ptr<Backend>::reclaim_copy(this));
  if (tensor) window->tensor_register(*tensor, true);
  return window;
}

}  // namespace shoal
#endif
