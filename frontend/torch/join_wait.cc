#include "join_wait.h"

#include <algorithm>
#include <cstring>
#include <thread>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

namespace shoal {
namespace {

// Most joins are over before the first, and so never ask the store. The second leaves a slow store time to answer.
constexpr Timeout kFirstLook{40}, kLastLook{500};
// Several of the compiling rank's periods.
constexpr Timeout kLeastExtension{3000};

}  // namespace

JoinWait::JoinWait(c10::intrusive_ptr<c10d::Store> store, Timeout timeout, shoal_comm witness)
    : Wait(timeout, witness), store_(std::move(store)), timeout_(timeout) {
  keep_checking();
}

void JoinWait::check() {
  Wait::check();
  if (timeout_ns == 0 || elapsed() < kFirstLook) return;
  if (count_ && (elapsed() + kLastLook).count() < timeout_ns) return;
  int64_t count = compiling_count();
  if (count != count_.value_or(count))
    timeout_ns = elapsed().count() + nanoseconds(std::max(timeout_, kLeastExtension));
  count_ = count;
}

int64_t JoinWait::compiling_count() const {
  auto* prefixed = dynamic_cast<c10d::PrefixStore*>(store_.get());
  try {
    return (prefixed ? prefixed->getUnderlyingNonPrefixStore() : store_)->add("shoal/compiling", 0);
  } catch (const std::exception&) {  // its server has gone, and the join will say which rank that was
    return count_.value_or(0);
  }
}

// Polls, because the store's own wait is deaf to Ctrl-C.
shoal_id JoinWait::take_id(const std::string& key) {
  for (std::chrono::microseconds nap(500); !store_->check({key});
       nap = std::min<decltype(nap)>(nap * 3 / 2, Timeout(50))) {
    check();
    if (timeout_ns > 0 && elapsed().count() > timeout_ns) {
      throw Error(
          SHOAL_TIMEOUT,
          c10::str("timed out: the group's first rank did not join in ", timeout_.count() / 1e3,
                   " s; check that it was started, and makes the same groups and first GPU calls as this rank"));
    }
    std::this_thread::sleep_for(nap);
  }
  std::vector<uint8_t> bytes = store_->get(key);
  store_->deleteKey(key);
  shoal_id id;
  if (bytes.size() != sizeof id) refuse("the store's ", key, " is not Shoal's; run one version of Shoal on all ranks");
  std::memcpy(&id, bytes.data(), sizeof id);
  return id;
}

}  // namespace shoal
