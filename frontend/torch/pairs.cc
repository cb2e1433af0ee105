// Sends and receives on a GPU that the rest of their group knows nothing of. Each pair has a communicator of its own.
#include <algorithm>

#include "group.h"

namespace shoal {

// Returns nothing for calls that belong to the whole group's communicator.
Group::ByPairs Group::by_pairs(const Batch& batch, const Launch& launch) {
  ByPairs pairs;
  if (!pairs_apart_ || !batch.only_transfers()) return pairs;
  if (launch.peer ? *launch.peer == rank : !partial_batches_ || is_connected()) return pairs;
  pairs.calls = batch.calls;
  // Connecting waits for the peer. With every rank's peers in rising order, no ranks wait for each other in a circle.
  auto by_peer = [](const shoal_call& a, const shoal_call& b) { return a.root < b.root; };
  if (pairs.calls.size() > 1) std::stable_sort(pairs.calls.begin(), pairs.calls.end(), by_peer);
  for (int peer : {pairs.calls.front().root, pairs.calls.back().root}) {
    if (peer < 0 || peer >= size) refuse("there is no rank ", peer, "; ranks run from 0 to ", size - 1);
  }
  for (shoal_call& call : pairs.calls) {
    call.comm = pairs.gpus.emplace_back(gpu_communicator(*batch.device, call.root))->handle;
    call.root = call.root > rank;
  }
  return pairs;
}

}  // namespace shoal
