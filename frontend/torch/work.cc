#include "work.h"

#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/record_function.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

namespace shoal {
namespace {

// That of the Completer's threads to which this thread's futures go.
thread_local size_t next_level = 0;
thread_local bool is_completer = false;

c10::intrusive_ptr<Future> new_future(std::vector<c10::Device> devices = {}) {
  return c10::make_intrusive<Future>(c10::ListType::ofTensors(), std::move(devices));
}

bool on_amd(c10::Stream stream) { return stream.device().is_cuda() && at::detail::getCUDAHooks().hasROCM(); }

bool is_profiled(const Launch& launch) { return launch.title && at::hasCallbacks(); }

std::optional<std::vector<at::Tensor>> profiled_inputs(const Batch& batch, const Launch& launch) {
  if (!is_profiled(launch)) return std::nullopt;
  return at::TensorList(batch.inputs.empty() ? batch.results : batch.inputs).vec();
}

c10d::WorkResult outcome(const Future& ended) {
  try {
    if (ended.hasError()) std::rethrow_exception(ended.exception_ptr());
    return c10d::WorkResult::SUCCESS;
  } catch (const Error& error) {
    return error.status == SHOAL_TIMEOUT ? c10d::WorkResult::TIMEOUT : c10d::WorkResult::COMM_ERROR;
  } catch (...) {
    return c10d::WorkResult::UNKNOWN;
  }
}

void serve(shoal_queue queue, size_t following_level) {
  next_level = following_level, is_completer = true;
  pthread_setname_np(pthread_self(), "shoal futures");
  for (uint64_t token; attempt(core().queue_next, queue, &token) == SHOAL_OK;) {
    c10::intrusive_ptr<HostWork>::reclaim(reinterpret_cast<HostWork*>(token))->complete_future();
  }
}

}  // namespace

void Completer::watch(shoal_work handle, c10::intrusive_ptr<HostWork> work) {
  std::unique_lock lock(mutex_);
  if (stopped_) {  // so the communicator is closed, and its work has ended
    lock.unlock();
    return work->complete_future();
  }
  Level& level = levels_[next_level];
  if (!level.queue) call(core().queue_new, &level.queue);
  if (!level.thread.joinable()) level.thread = std::thread(serve, level.queue, (next_level + 1) % levels_.size());
  call(core().watch, handle, level.queue, reinterpret_cast<uint64_t>(work.get()));
  work.release();  // to the thread
}

void Completer::stop() {
  {
    std::lock_guard lock(mutex_);
    if (std::exchange(stopped_, true)) return;
  }
  for (Level& level : levels_) {
    if (!level.thread.joinable()) continue;
    bool ends = attempt(core().queue_end, level.queue) == SHOAL_OK;
    if (ends && level.thread.get_id() != std::this_thread::get_id()) {
      level.thread.join();
    } else {
      level.thread.detach();
    }
  }
}

void Communicator::note_failure(int status) {
  if (!is_completer) sleep_if_exiting();  // the exit waits for a completer
  bool is_news = !has_reported_failure.exchange(true) && status != SHOAL_CLOSED && status != SHOAL_FORKED;
  if (is_news && on_failure) on_failure();
}

void Communicator::wait_for_stream(void* stream, Timeout timeout) {
  Wait wait(timeout);
  call(wait, core().wait_for_stream, handle, stream, &wait);
}

Work::Work(Batch batch, int rank, const Launch& launch, uint64_t sequence)
    : c10d::Work(rank, launch.type, is_profiled(launch) ? launch.title : nullptr, profiled_inputs(batch, launch)),
      batch_(std::move(batch)),
      sequence_(sequence) {}

bool Work::wait(Timeout) {
  c10d::Work::synchronize();  // which takes the work off the list that compiled graphs wait for
  return true;
}

c10::intrusive_ptr<Future> Work::getFuture() {
  auto future = new_future();
  future->markCompleted(result());
  return future;
}

c10::intrusive_ptr<Future> Work::getFutureResult() {
  auto future = c10::make_intrusive<Future>(c10::IntType::get());
  ending()->addCallback([future](Future& ended) { future->markCompleted(static_cast<int64_t>(outcome(ended))); });
  return future;
}

HostWork::~HostWork() {
  if (handle_) attempt(core().finish, handle_, nullptr);
}

void HostWork::adopt(std::shared_ptr<Communicator> comm, shoal_work handle) {
  comm_ = std::move(comm);
  handle_ = handle;
  if (!handle) settle(nullptr);
}

bool HostWork::isCompleted() {
  if (settled_) return true;
  int done = 0;
  call(core().test, handle_, &done);
  if (done) await({});
  return done;
}

std::exception_ptr HostWork::exception() const {
  return const_cast<HostWork*>(this)->isCompleted() ? Work::exception() : nullptr;
}

bool HostWork::wait(Timeout timeout) {
  await(timeout);
  std::unique_lock lock(mutex_);
  auto future = future_;
  lock.unlock();
  if (future) {
    complete_future();
    future->wait();
  }
  if (auto failure = Work::exception()) std::rethrow_exception(failure);
  return Work::wait();
}

void HostWork::abort() { call(core().abort, comm_->handle); }

c10::intrusive_ptr<Future> HostWork::getFuture() {
  {
    std::lock_guard lock(mutex_);
    if (future_) return future_;
    future_ = new_future();
  }
  if (isCompleted()) {
    complete_future();
  } else {
    comm_->completer.watch(handle_, c10::intrusive_ptr<HostWork>::reclaim_copy(this));
  }
  return future_;
}

void HostWork::complete_future() {
  await({});
  if (future_claimed_.exchange(true)) return;
  if (auto failure = Work::exception()) return future_->setError(failure);
  future_->markCompleted(result());
}

// Throws only if the calls may not have ended.
void HostWork::await(Timeout timeout) {
  if (settled_) return;
  std::exception_ptr failure;
  try {
    Wait wait(timeout);
    int done;
    comm_->call(wait, core().wait_for, handle_, &wait, 0, &done);
  } catch (const Error& error) {
    if (error.status == SHOAL_FORKED || error.status == SHOAL_REENTERED) throw;
    failure = std::current_exception();
  }
  std::call_once(settling_, [&] { settle(failure); });
}

void HostWork::settle(std::exception_ptr failure) {
  try {
    if (!failure) batch_.deliver();
  } catch (...) {
    failure = std::current_exception();
  }
  finish(failure);
  settled_ = true;
}

StreamWork::StreamWork(Batch batch, int rank, const Launch& launch, uint64_t sequence,
                       std::shared_ptr<Communicator> comm, c10::Stream origin, c10::Stream stream)
    : Work(std::move(batch), rank, launch, sequence),
      comm_(std::move(comm)),
      origin_(origin),
      stream_(stream),
      start_(stream.device_type(), c10::EventFlag::BACKEND_DEFAULT),
      end_(stream.device_type(),
           launch.timed || on_amd(stream) ? c10::EventFlag::BACKEND_DEFAULT : c10::EventFlag::PYTORCH_DEFAULT),
      origin_follows_(origin == stream) {
  if (origin != stream) {
    // ROCm 6 writes to a freed event at the end of a capture, if two streams recorded it there.
    c10::Event apart(stream.device_type());
    c10::Event& fork = on_amd(stream) ? apart : end_;
    fork.record(origin);
    fork.block(stream);
  }
  if (launch.timed) start_.record(stream);
}

StreamWork::~StreamWork() { release_tensors(); }

// Freed memory is reused on the stream that it was made on. That is safe once this stream has waited for the calls.
// Otherwise the allocator must hold the memory back, which makes a program need more.
void StreamWork::release_tensors() {
  Batch released = std::exchange(batch_, Batch(rank_, 0));
  if (origin_follows_) return;
  try {
    c10::impl::VirtualGuardImpl gpus(stream_.device_type());
    for (const auto* tensors : {&released.inputs, &released.results, &released.staged}) {
      for (const auto& tensor : *tensors) gpus.recordDataPtrOnStream(tensor.storage().data_ptr(), stream_);
    }
  } catch (const c10::Error&) {  // the GPU has failed, or the process is ending
  }
}

void StreamWork::mark_end() { end_.record(stream_); }

// HIP's own query spoils a capture that has since begun on the stream, and in some releases any other thread's.
bool StreamWork::has_ended() const {
  if (!on_amd(stream_) || !end_.eventId()) return end_.query();
  int done;
  call(core().event_done, stream_.device_index(), end_.eventId(), &done);
  return done;
}

std::exception_ptr StreamWork::exception() const {
  shoal_error error;
  int status = core().health(comm_->handle, &error);
  if (status == SHOAL_OK || status == SHOAL_CLOSED) return nullptr;
  comm_->note_failure(status);
  return std::make_exception_ptr(Error(status, error.message));
}

bool StreamWork::wait(Timeout timeout) {
  c10::Stream current = c10::impl::VirtualGuardImpl(stream_.device_type()).getStream(stream_.device());
  end_.block(current);
  if (current == origin_ && !origin_follows_.exchange(true)) batch_.release_inputs();  // a program may keep the work
  if (timeout > kNoTimeout && !has_ended()) comm_->wait_for_stream(current.native_handle(), timeout);
  if (auto failure = exception()) std::rethrow_exception(failure);
  return Work::wait();
}

float StreamWork::getDuration() const {
  if (!start_.was_marked_for_recording()) refuse("the call was not timed; call _enable_collectives_timing before it");
  if (!has_ended()) refuse("the call has not ended; synchronize before asking for its duration");
  return start_.elapsedTime(end_);
}

void StreamWork::abort() { call(core().abort, comm_->handle); }

c10::intrusive_ptr<Future> StreamWork::getFuture() {
  std::lock_guard lock(mutex_);
  if (!future_) {
    // The future notes the stream that is current, and makes its users' streams follow that.
    c10::StreamGuard guard(stream_);
    auto future = new_future({stream_.device()});
    future->markCompleted(result());
    future_ = std::move(future);
  }
  return future_;
}

c10::intrusive_ptr<Future> StreamWork::ending() {
  if (auto future = ending_unless_captured()) return future;
  refuse("a captured call ends only when it is replayed; wait for the graph's stream instead");
}

c10::intrusive_ptr<Future> StreamWork::ending_unless_captured() {
  shoal_work handle;
  shoal_error error;
  int status = core().mark_stream(comm_->handle, stream_.native_handle(), &handle, &error);
  if (status == SHOAL_INVALID) return nullptr;
  if (status != SHOAL_OK) throw Error(status, error.message);
  auto mark = c10::make_intrusive<HostWork>(Batch(rank_, 0), rank_, Launch{}, getSequencenumber());
  mark->adopt(comm_, handle);
  return mark->getFuture();
}

}  // namespace shoal
