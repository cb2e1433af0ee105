// Kernels for processes that take turns on a GPU, where one that spins only keeps its peer from running.
//
// A call becomes several turns. In each, a block goes on until it would have to wait, and notes where it
// paused. The stream then waits for the rank's bell, which a peer rings whenever it sends or releases a
// message. A call that is complete rings its own bell, and the last turn spins like any other kernel, so
// the number of turns matters only to speed.
#include "plan.cuh"
#include "transfer.cuh"

// turns.go declares the same things in the same order.

constexpr u32 kBellWords = 16;  // a rank's bells have a cache line of their own

// Where a block stands with one peer, in one direction. A collective uses only the first of the two.
struct Pause {
  u64 position;  // a collective's steps so far, or the transfer's index
  u64 offset;    // within the transfer
  u64 call;      // as in Waiting
  u32 progress;
  u32 waits;
};

struct Turn {
  u64* bells;     // in host memory, by rank
  Pause* pauses;  // by block, then peer, then direction
  u32 first, last;
};

struct PlanTurn {
  Turn turn;
  PlanArgs args;
};

struct TransferTurn {
  Turn turn;
  ManyTransfers args;
};

struct TurnEnd {
  Turn turn;
  Comm comm;
  u32 blocks, collective;
};

static_assert(sizeof(Pause) == SHOAL_PAUSE && sizeof(PlanTurn) == SHOAL_PLAN_TURN &&
                  sizeof(TransferTurn) == SHOAL_TRANSFER_TURN && sizeof(TurnEnd) == SHOAL_TURN_END,
              "turns.cu and turns.go differ");

DEVICE void ring(const Turn& turn, u32 rank) {
  fence_release();
  store_relaxed(&turn.bells[rank * kBellWords], 1);
}

DEVICE bool has_pause(const Comm& comm) { return threadIdx.x < 2 * comm.size; }

DEVICE Pause& pause_of(const Turn& turn, const Comm& comm, u32 block) {
  return turn.pauses[block * 2 * comm.size + threadIdx.x];
}

DEVICE Waiting* waiting_of(const Comm& comm, bool collective) {
  const u32 activity = collective ? kCollective : threadIdx.x % 2 == 0 ? kSending : kReceiving;
  return &comm.status->waiting[activity * kMaxRanks + threadIdx.x / 2];
}

// Whether the block has work left.
DEVICE bool open_turn(const Turn& turn, const Comm& comm, bool collective) {
  // A kernel that spins shows its own waits, again and again.
  if (turn.last && blockIdx.x == 0 && has_pause(comm)) store_relaxed(&waiting_of(comm, collective)->present, 0);
  return turn.first || sync_block_any(has_pause(comm) && pause_of(turn, comm, blockIdx.x).waits);
}

struct PlanTurnState {
  PlanState plan;
  u32 late[kMaxRanks];
};

// Notes the peers that the step would wait for, and returns whether there are any.
DEVICE bool would_wait(const PlanArgs& args, PlanTurnState& state, const Pack* program, StepRecord step, u32 piece,
                       bool first_piece) {
  bool waits = false;
  for (u32 i = threadIdx.x; i < step.operands; i += blockDim.x) {
    const OperandRecord r = ((const OperandRecord*)program)[step.first_operand + i];
    if (r.place != kWire || (!first_piece && Piece(args, state.plan, r, piece).bytes == 0)) continue;
    Link& link = state.plan.session.links[r.part];
    const u64* stamped = &link.in->headers[link.received % kDepth].word[1];
    if (r.position < r.sources ? load_relaxed(stamped) >> 32 == link.received + 1 : in_flight_at_most(link, kDepth - 1))
      continue;
    state.late[r.part] = waits = true;
  }
  return sync_block_any(waits);
}

KERNEL(plan_turn, PlanTurn, both) {
  SHARED(PlanTurnState, state);
  const Turn& turn = both.turn;
  const PlanArgs& args = both.args;
  const Comm& comm = args.call.comm;
  if (!open_turn(turn, comm, true)) return;
  if (threadIdx.x < comm.size) state.late[threadIdx.x] = 0;
  const u64 resume = turn.first ? 0 : turn.pauses[blockIdx.x * 2 * comm.size].position;
  const Pack* program = open_plan(args, state.plan, turn.first);
  if (!program) return;

  u64 position = 0;
  bool failed = false;
  for_each_step(args, state.plan, program, [&](StepRecord step, u32 piece, bool first_piece) {
    if (position >= resume) {
      if (!turn.last && would_wait(args, state, program, step, piece, first_piece)) return false;
      failed = !run_step<SHOAL_MATH, Simple>(args, state.plan, program, step, piece, first_piece);
      for (u32 i = threadIdx.x; !failed && i < step.operands; i += blockDim.x) {
        if (state.plan.duties[i].kind != Duty::kNone) ring(turn, state.plan.duties[i].peer);
      }
    }
    position++;
    return !failed;
  });
  if (failed) return;
  const Session& s = state.plan.session;
  if (has_pause(comm)) pause_of(turn, comm, blockIdx.x) = {position, 0, s.number, 0, state.late[threadIdx.x / 2]};
  close_links(comm, s);
}

struct InTurns {
  const Turn& turn;
  const Comm& comm;

  DEVICE void resume(Queue& queue, const Transfer* transfers) const {
    if (turn.first) return;
    const Pause& pause = pause_of(turn, comm, blockIdx.x);
    queue.transfer = transfers + pause.position;
    queue.offset = pause.offset;
  }
  DEVICE bool pauses() const { return !turn.last; }
  DEVICE void tell(u32 peer) const { ring(turn, peer); }
  DEVICE void save(const Queue& queue, const Transfer* transfers, const Link& link) const {
    const bool waits = queue.transfer != queue.end;
    pause_of(turn, comm, blockIdx.x) = {u64(queue.transfer - transfers), queue.offset,
                                        waits ? queue.transfer->signature : 0,
                                        queue.activity == kSending ? link.sent : link.received, waits};
  }
};

KERNEL(transfer_turn, TransferTurn, both) {
  SHARED(TransferState, state);
  const ManyTransfers& args = both.args;
  if (!open_turn(both.turn, args.comm, false)) return;
  run_transfers(args.comm, args.transfers, args.count, args.misaligned, state, InTurns{both.turn, args.comm});
}

// One block follows each turn. It shows the host what the call waits for, and opens the gate if that is nothing.
KERNEL(end_turn, TurnEnd, end) {
  const Turn& turn = end.turn;
  const Comm& comm = end.comm;
  const u64 number = comm.blocks[0].calls + 1;
  bool waits = false;
  if (has_pause(comm)) {
    Waiting* waiting = waiting_of(comm, end.collective);
    for (u32 block = 0; block < end.blocks && !waits; block++) {
      const Pause& pause = pause_of(turn, comm, block);
      if (!(waits = pause.waits)) continue;
      store_relaxed(&waiting->call, pause.call);
      store_relaxed(&waiting->progress, pause.progress);
    }
    store_relaxed(&waiting->present, waits);
  }
  waits = sync_block_any(waits);
  if (turn.last && end.collective) {
    if (!waits) record_end(comm, number);
    count_call(comm, number);
  }
  // The host rings when it aborts, but only once.
  if (threadIdx.x == 0 && !turn.last && (!waits || load_relaxed(&comm.status->abort) != 0)) ring(turn, comm.rank);
}

// Follows a kernel that takes no turns, whose releases a paused peer may be waiting for.
KERNEL(ring_peers, TurnEnd, end) {
  if (threadIdx.x < end.comm.size && threadIdx.x != end.comm.rank) ring(end.turn, threadIdx.x);
}
