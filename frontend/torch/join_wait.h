// The wait for a communicator's other ranks.
#ifndef SHOAL_TORCH_JOIN_WAIT_H
#define SHOAL_TORCH_JOIN_WAIT_H

#include <optional>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "runtime.h"

namespace shoal {

// A rank that has its module cached must not give up on one that is still compiling it. That one keeps raising a count
// in the job's store (see python/shoal/_extension.py), and the timeout starts again whenever the count has changed.
class JoinWait final : public Wait {
 public:
  JoinWait(c10::intrusive_ptr<c10d::Store> store, Timeout timeout, shoal_comm witness);

  void check() override;
  // Waits for the ID under a key, and removes the key.
  shoal_id take_id(const std::string& key);

 private:
  std::chrono::nanoseconds elapsed() const { return std::chrono::steady_clock::now() - began_; }
  int64_t compiling_count() const;

  const c10::intrusive_ptr<c10d::Store> store_;
  const Timeout timeout_;
  const std::chrono::steady_clock::time_point began_ = std::chrono::steady_clock::now();
  std::optional<int64_t> count_;
};

}  // namespace shoal

#endif
