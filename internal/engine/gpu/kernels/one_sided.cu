// Puts, signals and waits between GPUs that reach each other's memory. docs/gpu-windows.md has the protocol.
#include "doorbell.cuh"

constexpr u32 kRowBytes = kWarp * kPackBytes, kTileBytes = kTilePacks * kRowBytes;

// The pointers are the lane's own, and so is the count of bytes that are left.
DEVICE void put_tile(const char* from, char* to, int left) {
  const int whole = (u64(from) | u64(to)) % kPackBytes == 0 ? left - int(kPackBytes) + 1 : 0;
  Pack packs[kTilePacks] = {};
#pragma unroll
  for (int row = 0; row < int(kTilePacks); row++) {
    if (row * int(kRowBytes) < whole) packs[row] = load_pack(from + row * kRowBytes);
  }
#pragma unroll
  for (int row = 0; row < int(kTilePacks); row++) {
    if (row * int(kRowBytes) < whole) store_pack(to + row * kRowBytes, packs[row]);
  }
#pragma unroll 1
  for (int at = 0; at < left; at += kRowBytes) {
    const u32 bytes = smaller<u32>(left - at, kPackBytes);
    if (at >= whole) store_unaligned(to + at, load_unaligned(from + at, bytes), bytes);
  }
}

// The warps of all blocks take the tiles of all puts in rotation.
DEVICE void make_puts(const Access* puts, u32 count) {
  const u32 warps = blockDim.x / kWarp, in_row = threadIdx.x % kWarp * kPackBytes;
  u32 tile = threadIdx.x / kWarp * gridDim.x + blockIdx.x, first_tile = 0;
#pragma unroll 1
  for (u32 i = 0; i < count; first_tile = puts[i++].end_tile) {
#pragma unroll 1
    for (; tile < puts[i].end_tile; tile += warps * gridDim.x) {
      const u64 start = u64(tile - first_tile) * kTileBytes;
      const int left = int(within(start, kTileBytes, puts[i].amount)) - int(in_row);
      put_tile(puts[i].own + start + in_row, puts[i].target + start + in_row, left);
    }
  }
}

// Whether the block is the last to have made its puts. The others' are then released.
DEVICE bool finishes_last(AccessState* state) {
  sync_block();
  if (gridDim.x == 1) return true;
  bool last = false;
  if (threadIdx.x == 0) {
    fence_release();
    last = add_local(&state->finished, 1u) == gridDim.x - 1;
    if (last) state->finished = 0;
  }
  return sync_block_any(last);
}

// Only the sender writes a counter, so it needs no atomic operation on a peer's memory, which PCIe lacks.
DEVICE void send_signals(const Launch& launch, const Access* signals, u32 count) {
#pragma unroll 1
  for (u32 i = threadIdx.x; i < count; i += blockDim.x) {
    const Access& signal = signals[i];
    const u64 sent = add_local((u64*)signal.own, signal.amount) + signal.amount;
    fence_release();
    store_relaxed((u64*)signal.target, sent);
    if (launch.doorbells) ring(launch, signal.rank);
  }
}

// Each thread has at most one wait.
DEVICE void await_signals(const Comm& comm, const Access& wait) {
  const u64 wanted = *(u64*)wait.own + wait.amount;
  Backoff backoff;
  for (u64 seen; (seen = load_polled((u64*)wait.target)) < wanted;) {
    if (backoff.aborted(comm, kAwaitingSignals, threadIdx.x, wait.rank, wait.amount, u32(seen))) return;
  }
  acquire_polled();
  backoff.end(comm);
  *(u64*)wait.own = wanted;
}

// One of the launches between which the stream waits. It takes all the signals or none, and shows the host who is late.
DEVICE void look_for_signals(const Accesses& all, const Access* waits) {
  const Launch& launch = all.launch;
  const bool over = !launch.first && all.state->taken, looks = !over && threadIdx.x < all.waits;
  bool late = false;
  if (looks) {
    const Access& wait = waits[threadIdx.x];
    const u64 seen = load_relaxed((u64*)wait.target);
    late = !launch.last && seen < *(u64*)wait.own + wait.amount;
    Waiting* waiting = &all.comm.status->waiting[kAwaitingSignals * kMaxMembers + threadIdx.x];
    store_relaxed(&waiting->call, wait.amount);
    store_relaxed(&waiting->progress, seen);
    store_relaxed(&waiting->present, late ? wait.rank + 1 : 0);
  }
  late = sync_block_any(late);
  if (looks && !late) await_signals(all.comm, waits[threadIdx.x]);
  if (threadIdx.x != 0 || launch.last) return;
  all.state->taken = !late;
  // The host rings when it aborts, but only once.
  if (!late || load_relaxed(&all.comm.status->abort) != 0) ring(launch, all.comm.rank);
}

DEVICE void make_accesses(const Accesses& all, const Access* list) {
  if (all.puts > 0) {
    make_puts(list, all.puts);
    if ((all.signals + all.waits == 0 && !all.receipt) || !finishes_last(all.state)) return;
  }
  send_signals(all.launch, list + all.puts, all.signals);
  if (all.waits > 0) {
    if (all.signals > 0) sync_block();  // a lane must not start to wait before its warp has signalled
    const Access* waits = list + all.puts + all.signals;
    if (all.launch.doorbells) return look_for_signals(all, waits);
    if (threadIdx.x < all.waits) await_signals(all.comm, waits[threadIdx.x]);
  }
  if (!all.receipt) return;
  sync_block();
  if (threadIdx.x != 0) return;
  fence_release();
  store_relaxed(all.receipt, all.number);
}

KERNEL(single_accesses, SingleAccesses, args) { make_accesses(args.all, args.list); }

KERNEL(few_accesses, FewAccesses, args) { make_accesses(args.all, args.list); }

KERNEL(many_accesses, ManyAccesses, args) { make_accesses(args.all, args.list); }

// For a device whose streams cannot do this themselves. The host ends a wait by raising the word.
KERNEL(operate_on_words, WordOps, ops) {
#pragma unroll 1
  for (u32 i = 0; i < ops.count; i++) {
    const WordOp& op = ops.list[i];
    if (op.kind == kAwaitWord) {
      while (load_polled(op.address) < op.value) spin_sleep();
      acquire_polled();
      continue;
    }
    fence_release();
    if (op.kind == kWriteWord) {
      store_relaxed(op.address, op.value);
    } else {
      *(volatile u32*)op.address = u32(op.value);
    }
  }
}
