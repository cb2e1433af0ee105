// A group's timeout, and its extensions.
#include <cstdlib>

#include "group.h"

namespace shoal {

void Group::set_timeout(Timeout timeout) {
  timeout_ = timeout;
  apply_timeout();
}

void Group::extend_timeout(Timeout extra) {
  if (std::getenv("SHOAL_TIMEOUT")) return;  // which wins over the group's
  {
    std::lock_guard lock(mutex_);
    extensions_.push_back({extra, nullptr});
    has_extensions_ = true;
  }
  apply_timeout();
}

// Gives new extensions the work that ends them, and drops those whose work has ended.
void Group::review_extensions(const c10::intrusive_ptr<Work>& latest) {
  if (device() && is_capturing()) return;
  std::unique_lock lock(mutex_);
  auto reviewed = std::exchange(extensions_, {});
  lock.unlock();
  std::vector<Extension> kept;
  for (auto& extension : reviewed) {
    if (!extension.until) extension.until = latest;
    if (!extension.until || !extension.until->isCompleted()) kept.push_back(extension);
  }
  lock.lock();
  extensions_.insert(extensions_.end(), kept.begin(), kept.end());
  has_extensions_ = !extensions_.empty();
  lock.unlock();
  apply_timeout();
}

void Group::apply_timeout() {
  Timeout timeout = timeout_;
  if (timeout > kNoTimeout) {
    std::lock_guard lock(mutex_);
    for (const auto& extension : extensions_) timeout += extension.extra;
  }
  for (const auto& comm : communicators()) attempt(core().set_timeout, comm->handle, nanoseconds(timeout));
}

}  // namespace shoal
