// What the several launches of one call share. See Launch and Pause in layout.go.
#pragma once
#include "link.cuh"

DEVICE void ring(const Launch& launch, u32 rank) {
  fence_release();
  store_relaxed(&launch.doorbells[rank * kDoorbellWords], 1);
}

DEVICE bool has_pause(const Comm& comm) { return threadIdx.x < 2 * comm.size; }

DEVICE Pause& pause_of(const Launch& launch, const Comm& comm, u32 block) {
  return launch.pauses[block * 2 * comm.size + threadIdx.x];
}

DEVICE Waiting* waiting_of(const Comm& comm, bool collective) {
  const u32 activity = collective ? kCollective : threadIdx.x % 2 == 0 ? kSending : kReceiving;
  return &comm.status->waiting[activity * kMaxMembers + threadIdx.x / 2];
}

// Whether the block has work left.
DEVICE bool open_launch(const Launch& launch, const Comm& comm, bool collective) {
  // A kernel that spins shows its own waits, again and again.
  if (launch.doorbells && launch.last && blockIdx.x == 0 && has_pause(comm))
    store_relaxed(&waiting_of(comm, collective)->present, 0);
  return launch.first || sync_block_any(has_pause(comm) && pause_of(launch, comm, blockIdx.x).waits);
}
