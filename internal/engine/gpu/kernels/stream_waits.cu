// Kernels for processes that share a GPU without MPS, where one that spins only keeps its peer from running.
//
// A call becomes several launches. In each, a block goes on until it would have to wait, and notes where it paused. The
// stream then waits for the rank's doorbell, which a peer rings whenever it sends or releases a message. A call that is
// complete rings its own, and the last launch spins like any other kernel, so their number matters only to speed.
#include "doorbell.cuh"
#include "plan.cuh"

struct PausingState {
  PlanState plan;
  u32 late[kMaxMembers];
};

// Notes the peers that the step would wait for, and returns whether there are any.
DEVICE bool would_wait(const PlanArgs& args, PausingState& state, const Pack* program, StepRecord step, u32 slice,
                       bool first_slice) {
  bool waits = false;
  for (u32 i = threadIdx.x; i < step.operands; i += blockDim.x) {
    const OperandRecord r = ((const OperandRecord*)program)[step.first_operand + i];
    if (r.place != kWire || (!first_slice && Slice(args, state.plan, r, slice).bytes == 0)) continue;
    Link& link = state.plan.session.links[peer_of(r)];
    const u64* stamped = &link.in->headers[link.received % kDepth].word[1];
    if (r.position < r.sources ? load_relaxed(stamped) >> 32 == link.received + 1 : in_flight_at_most(link, kDepth - 1))
      continue;
    state.late[peer_of(r)] = link.rank + 1, waits = true;
  }
  return sync_block_any(waits);
}

KERNEL(pausing_plan, PlanLaunch, both) {
  SHARED(PausingState, state);
  const Launch& launch = both.launch;
  const PlanArgs& args = both.args;
  const Comm& comm = args.call.comm;
  if (!open_launch(launch, comm, true)) return;
  if (threadIdx.x < comm.size) state.late[threadIdx.x] = 0;
  const u64 resume = launch.first ? 0 : launch.pauses[blockIdx.x * 2 * comm.size].position;
  const Pack* program = open_plan(args, state.plan, launch.first);
  if (!program) return;

  u64 position = 0;
  bool failed = false;
  for_each_step<Simple>(args, state.plan, program, [&](StepRecord step, u32 slice, bool first_slice) {
    if (position >= resume) {
      if (!launch.last && would_wait(args, state, program, step, slice, first_slice)) return false;
      failed = !run_step<SHOAL_MATH, Simple>(args, state.plan, program, step, slice, first_slice);
      for (u32 i = threadIdx.x; !failed && i < step.operands; i += blockDim.x) {
        if (state.plan.pending[i].kind != PendingPost::kNone) ring(launch, state.plan.pending[i].peer);
      }
    }
    position++;
    return !failed;
  });
  if (failed) return;
  const Session& s = state.plan.session;
  if (has_pause(comm))
    pause_of(launch, comm, blockIdx.x) = {position, 0, s.number, 0, 0, 0, state.late[threadIdx.x / 2]};
  close_links(comm, s);
}

// One block follows each launch. It shows the host what the call waits for, and ends the stream's wait if that is
// nothing.
KERNEL(end_launch, LaunchEnd, end) {
  const Launch& launch = end.launch;
  const Comm& comm = end.comm;
  const u64 number = comm.blocks[0].calls + 1;
  u32 waits = 0;
  if (has_pause(comm)) {
    Waiting* waiting = waiting_of(comm, end.collective);
    for (u32 block = 0; block < end.blocks && !waits; block++) {
      const Pause& pause = pause_of(launch, comm, block);
      if (!(waits = pause.waits)) continue;
      store_relaxed(&waiting->call, pause.call);
      store_relaxed(&waiting->progress, pause.progress);
    }
    store_relaxed(&waiting->present, waits);
  }
  waits = sync_block_any(waits != 0);
  if (launch.last && end.collective) {
    if (!waits) record_end(comm, number);
    count_call(comm, number);
  }
  // The host rings when it aborts, but only once.
  if (threadIdx.x == 0 && !launch.last && (!waits || load_relaxed(&comm.status->abort) != 0)) ring(launch, comm.rank);
}

// Follows a kernel that cannot pause, whose releases a paused peer may be waiting for.
KERNEL(ring_peers, LaunchEnd, end) {
  if (threadIdx.x < end.comm.size && threadIdx.x != end.comm.rank) ring(end.launch, threadIdx.x);
}
