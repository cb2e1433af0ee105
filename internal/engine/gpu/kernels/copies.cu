// The kernels that do no arithmetic.
#include "short_transfers.cuh"

KERNEL(short_transfers, FewTransfers, args) {
  SHARED(ShortState, state);
  run_short_transfers(args, state);
}

KERNEL(few_transfers, FewTransfers, args) {
  SHARED(TransferState, state);
  run_transfers(args.all, args.ranks, args.list, state);
}

KERNEL(many_transfers, ManyTransfers, args) {
  SHARED(TransferState, state);
  run_transfers(args.all, args.ranks, args.list, state);
}

// One block waits here for the peers to reach a collective, so that the collective's own many blocks need not.
// Its members are the ranks of the machine, and nothing tells it of one that is across the network.
KERNEL(await_peers, Collective, call) {
  const Comm& comm = call.comm;
  const u64 number = comm.blocks[0].calls + 1;
  if (threadIdx.x == comm.rank) record_call(call, number);
  const Path path = *column_at(comm, serves_peer(comm) ? threadIdx.x : 0);
  const bool waits = serves_peer(comm) && !path.proxied;
  if (waits) store_relaxed(&path.out->arrived, number);
  Backoff backoff;
  while (waits && i64(load_relaxed(&path.in->arrived) - number) < 0) {
    if (backoff.aborted(comm, kCollective, threadIdx.x, path.rank, number, 0)) return;
  }
  backoff.end(comm);
}

// Writes to the peers' memory, and reads it. A driver may report access that the machine does not give.
KERNEL(probe, ProbeArgs, args) {
  Fifo* fifo = threadIdx.x < kMaxMembers ? args.fifos[threadIdx.x] : nullptr;
  if (!fifo) return;
  if (args.token != 0) store_relaxed(&fifo->probe, args.token);
  fence_release();
  store_relaxed(&args.seen[threadIdx.x], load_acquire(&fifo->probe));
}

// Puts per-rank counts where the next kernel reads them. As an argument, they are part of a graph.
KERNEL(store_words, StoreArgs, args) {
  for (u32 i = threadIdx.x; i < args.count; i += blockDim.x) args.to[i] = args.words[i];
}
