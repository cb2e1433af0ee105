// Finds the store on which a communicator's ranks meet, and this rank's place among them.
#ifndef SHOAL_TORCHCOMMS_RENDEZVOUS_H
#define SHOAL_TORCHCOMMS_RENDEZVOUS_H

#include <comms/torchcomms/TorchCommOptions.hpp>
#include <string>

#include "../torch/runtime.h"

namespace shoal::torchcomms {

using StorePointer = c10::intrusive_ptr<c10d::Store>;

struct Membership {
  StorePointer store;
  int rank, size;
};

StorePointer with_prefix(const std::string& prefix, StorePointer store);

// The ranks that the launcher started. They meet on the options' store, or else on the launcher's.
Membership launched_membership(const torch::comms::CommOptions& options);

// What names a rank to reconfigure. Ranks without a store in their options each serve one, whose address is in their
// handle, and meet on the first member's. So they depend on no process outside the new communicator.
class InitHandle {
 public:
  explicit InitHandle(const torch::comms::CommOptions& options);

  const std::string& text() const { return text_; }
  Membership membership(const torch::comms::ReconfigureOptions& options, Timeout timeout) const;

 private:
  StorePointer given_, served_;
  std::string text_;
};

}  // namespace shoal::torchcomms

#endif
