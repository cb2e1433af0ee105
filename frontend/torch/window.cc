#include "window.h"

#include <ATen/ops/from_blob.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>

namespace shoal {
namespace {

at::Tensor view_at(void* address, at::IntArrayRef shape, const at::Tensor& model) {
  // A peer's memory may be on another GPU than the one that addresses it.
  return at::for_blob(address, shape).options(model.options()).target_device(model.device()).make_tensor();
}

}  // namespace

void Batch::put(const Tensor& tensor, int64_t peer, shoal_window window, int64_t offset) {
  if (offset < 0 || offset > INT64_MAX / tensor.element_size()) {
    refuse("a put at element ", offset, " does not fit the window of rank ", peer, "; pass an offset inside it");
  }
  shoal_call& call = add_move(SHOAL_PUT, tensor, nullptr, input(tensor), peer);
  call.window = window, call.offset = offset * tensor.element_size();
}

void Batch::signal(int kind, c10::Device where, int64_t peer, int counter) {
  place(where);
  shoal_call& call = add(kind, nullptr, nullptr, peer);
  call.count = 1, call.counter = counter;
}

int Group::take_counter() {
  std::unique_lock lock(mutex_);
  auto uses = counter_uses_;
  lock.unlock();
  shoal_call most{};
  most.comm = host_->handle, most.place = SHOAL_ON_HOST, most.collective = SHOAL_ALL_REDUCE, most.op = SHOAL_MAX;
  most.type = SHOAL_INT32, most.count = uses.size(), most.src = most.dst = uses.data();
  Wait wait;
  host_->call(wait, core().run, &most, 1, &wait);

  lock.lock();
  std::rotate(uses.begin(), uses.begin() + next_counter_, uses.end());
  int counter = (next_counter_ + (std::min_element(uses.begin(), uses.end()) - uses.begin())) % uses.size();
  next_counter_ = (counter + 1) % uses.size();
  counter_uses_[counter]++;
  return counter;
}

void Group::release_counter(int counter) {
  std::lock_guard lock(mutex_);
  counter_uses_[counter]--;
}

Window::~Window() { release(); }

void Window::open(const at::Tensor& tensor, bool owning) {
  if (handle_) refuse("the window has a tensor already; call tensor_deregister first, or make another window");
  if (!tensor.defined() || tensor.layout() != at::kStrided || !tensor.is_contiguous() || tensor.is_conj() ||
      tensor.is_neg()) {
    refuse("only a contiguous tensor can be a window; pass the one that this is a view of");
  }
  if (!tensor.is_cpu() && !tensor.is_cuda())
    refuse("the window is on ", tensor.device(), "; move it to the CPU or a GPU");
  WithoutGil released;
  shoal_comm comm = group->communicator(tensor.device());
  at::Tensor own = owning ? tensor : view_at(tensor.data_ptr(), tensor.sizes(), tensor);
  // A peer may put as soon as its own call returns, so what is queued for the tensor must be done.
  if (tensor.is_cuda() && !is_capturing()) group->wait_for_gpu({});
  counter_ = group->take_counter();
  auto on_failure = c10::make_scope_exit([&] { group->release_counter(counter_); });
  Wait wait;
  wait.call(core().open_window, comm, tensor.data_ptr(), tensor.nbytes(), &wait, &handle_);
  on_failure.release();
  own_ = std::move(own);
}

void Window::close() {
  check_open();
  auto releasing = c10::make_scope_exit([&] { release(); });
  WithoutGil released;
  Wait wait;
  wait.call(core().close_window, handle_, &wait);
}

void Window::release() {
  if (!handle_) return;
  {
    WithoutGil released;
    attempt(core().release_window, std::exchange(handle_, 0));  // a group that has ended took its windows with it
  }
  group->release_counter(counter_);
  own_.reset();
}

void Window::check_open() const {
  if (!handle_) refuse("the window has no tensor; call tensor_register first");
}

Batch Window::put(const at::Tensor& tensor, int64_t peer, int64_t offset) const {
  check_open();
  if (tensor.device() != own_.device()) {
    refuse("the tensor is on ", tensor.device(), " and the window on ", own_.device(), "; put them on one device");
  }
  Batch batch = group->batch();
  batch.put(tensor, peer, handle_, offset);
  return batch;
}

Batch Window::signalling(int kind, int64_t peer) const {
  check_open();
  Batch batch = group->batch();
  batch.signal(kind, own_.device(), peer, counter_);
  return batch;
}

std::pair<void*, size_t> Window::part(int64_t rank) const {
  check_open();
  if (rank < 0 || rank >= group->size) refuse("there is no rank ", rank, "; ranks run from 0 to ", group->size - 1);
  std::pair<void*, size_t> found;
  call(core().window_part, handle_, rank, &found.first, &found.second);
  return found;
}

at::Tensor Window::map(int64_t rank) const {
  auto [address, bytes] = part(rank);
  if (rank == group->rank) return own_.alias();
  if (!address) refuse("the window of rank ", rank, " is not mapped here, as get_attr tells; use put instead");
  int64_t count = bytes / own_.element_size();
  return view_at(address, count == own_.numel() ? own_.sizes() : at::IntArrayRef(count), own_);
}

}  // namespace shoal
