// One rank of an MPI peer: it sleeps on the referee's socket, and answers as ../rank.go does for Shoal.

#define _GNU_SOURCE
#include <mpi.h>
#include <sched.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <time.h>

enum { kPrepare, kTime, kCheck };
// The numbers of internal/plan and internal/reduce.
enum { kAllReduce, kAllGather, kReduceScatter, kBroadcast, kReduce, kAllToAll, kGather, kScatter };
enum { kInt8, kUint8, kInt32, kUint32, kInt64, kUint64, kFloat32 = 7, kFloat64 };
enum { kLine = 64, kPage = 4096, kMaxSlots = 256, kMaxBuffers = 16 };

typedef struct {
  int64_t verb, slot;
  int64_t collective, type, count, input_bytes, output_bytes;
  int64_t op, root, buffers, offset_bytes, in_place;
  int64_t warmups, calls, touch, communicate;
  int64_t salt, input_tile, output_tile, output_parts;
} Request;

typedef struct {
  double microseconds;
  int64_t wrong, allocations, algorithm, protocol;
} Outcome;

typedef struct {
  uint8_t* allocations[2];
  uint8_t *input, *output;
  void *send, *receive;  // the same, or MPI_IN_PLACE
} Buffers;

typedef struct {
  int collective, count, root;
  MPI_Datatype type;
  MPI_Op op;
  size_t input_bytes, output_bytes;
  int sets, turn;
  Buffers buffers[kMaxBuffers];
} Slot;

static int rank, ranks, referee;
static volatile uint8_t touched_sum;

static _Noreturn void fail(const char* why) {
  fprintf(stderr, "MPI rank %d: %s\n", rank, why);
  MPI_Abort(MPI_COMM_WORLD, 1);
  exit(1);
}

static uint8_t* allocate(size_t bytes) {
  void* memory;  // aligned as Go aligns Shoal's
  if (posix_memalign(&memory, bytes > 8 * kPage ? kPage : kLine, bytes + 1)) fail("out of memory: lower --sizes");
  return memset(memory, 1, bytes);
}

static int receive(void* to, size_t bytes) { return !bytes || recv(referee, to, bytes, MSG_WAITALL) == (ssize_t)bytes; }

static void reply(const void* from, size_t bytes) {
  if (send(referee, from, bytes, 0) != (ssize_t)bytes) fail("lost the referee");
}

static MPI_Datatype datatype(int64_t type) {
  switch (type) {
    case kInt8:
      return MPI_INT8_T;
    case kUint8:
      return MPI_UINT8_T;
    case kInt32:
      return MPI_INT32_T;
    case kUint32:
      return MPI_UINT32_T;
    case kInt64:
      return MPI_INT64_T;
    case kUint64:
      return MPI_UINT64_T;
    case kFloat32:
      return MPI_FLOAT;
    case kFloat64:
      return MPI_DOUBLE;
  }
  fail("MPI has no such type: use an integer type, float32 or float64");
}

static MPI_Op operation(int64_t op) {
  const MPI_Op ops[] = {MPI_SUM, MPI_PROD, MPI_MAX, MPI_MIN, MPI_OP_NULL, MPI_BAND, MPI_BOR, MPI_BXOR};
  if (ops[op] == MPI_OP_NULL) fail("MPI has no average: leave it out of --ops");
  return ops[op];
}

static int communicate(const Slot* s, const Buffers* b) {
  MPI_Comm world = MPI_COMM_WORLD;
  switch (s->collective) {
    case kAllReduce:
      return MPI_Allreduce(b->send, b->receive, s->count, s->type, s->op, world);
    case kAllGather:
      return MPI_Allgather(b->send, s->count, s->type, b->receive, s->count, s->type, world);
    case kReduceScatter:
      return MPI_Reduce_scatter_block(b->send, b->receive, s->count, s->type, s->op, world);
    case kBroadcast:
      return MPI_Bcast(b->output, s->count, s->type, s->root, world);
    case kReduce:
      return MPI_Reduce(b->send, b->receive, s->count, s->type, s->op, s->root, world);
    case kAllToAll:
      return MPI_Alltoall(b->send, s->count, s->type, b->receive, s->count, s->type, world);
    case kGather:
      return MPI_Gather(b->send, s->count, s->type, b->receive, s->count, s->type, s->root, world);
    case kScatter:
      return MPI_Scatter(b->send, s->count, s->type, b->receive, s->count, s->type, s->root, world);
    default:
      return MPI_Sendrecv(b->send, s->count, s->type, (rank + 1) % ranks, 0, b->receive, s->count, s->type,
                          (rank + ranks - 1) % ranks, 0, world, MPI_STATUS_IGNORE);
  }
}

// In place, the shorter buffer is the rank's part of the longer, but MPI's reduce-scatter fills the first part.
static Buffers place(const Slot* s, size_t offset, int in_place) {
  size_t in = s->input_bytes, out = s->output_bytes;
  // MPI's broadcast has one buffer, so the root works in place, as Shoal's does.
  in_place |= s->collective == kBroadcast && rank == s->root;
  Buffers b = {.allocations = {allocate(offset + (in_place && out > in ? out : in))}};
  b.input = b.output = b.allocations[0] + offset;
  if (!in_place) {
    b.output = (b.allocations[1] = allocate(offset + out)) + offset;
  } else if (in < out) {
    b.input += rank * in;
  } else if (s->collective == kScatter) {
    b.output += rank * out;
  }
  b.send = b.input, b.receive = b.output;
  int rooted = s->collective == kReduce || s->collective == kGather || s->collective == kScatter;
  if (in_place && (!rooted || rank == s->root)) *(s->collective == kScatter ? &b.receive : &b.send) = MPI_IN_PLACE;
  return b;
}

static void prepare(Slot* s, const Request* r) {
  if (r->count > INT32_MAX) fail("MPI counts have 32 bits: lower --sizes");
  if (r->buffers > kMaxBuffers) fail("too many sets of buffers");
  for (int i = 0; i < s->sets; i++) free(s->buffers[i].allocations[0]), free(s->buffers[i].allocations[1]);
  *s = (Slot){.collective = (int)r->collective,
              .count = (int)r->count,
              .root = (int)r->root,
              .type = datatype(r->type),
              .op = operation(r->op),
              .input_bytes = r->input_bytes,
              .output_bytes = r->output_bytes,
              .sets = (int)r->buffers};
  for (int i = 0; i < s->sets; i++) s->buffers[i] = place(s, r->offset_bytes, (int)r->in_place);
  communicate(s, s->buffers);
}

// These two are the loops of internal/tools/bench/touch.go.
static void write_lines(volatile uint8_t* memory, size_t bytes, uint8_t stamp) {
  for (; bytes > 8 * kLine; memory += 8 * kLine, bytes -= 8 * kLine) {
#pragma GCC unroll 8
    for (int i = 0; i < 8; i++) memory[i * kLine] = stamp;
  }
  for (size_t i = 0; i < bytes; i += kLine) memory[i] = stamp;
}

static uint8_t read_lines(const volatile uint8_t* memory, size_t bytes) {
  uint8_t sum = 0;
  for (; bytes > 8 * kLine; memory += 8 * kLine, bytes -= 8 * kLine) {
#pragma GCC unroll 8
    for (int i = 0; i < 8; i++) sum += memory[i * kLine];
  }
  for (size_t i = 0; i < bytes; i += kLine) sum += memory[i];
  return sum;
}

static void repeat(Slot* s, const Request* r, int64_t calls) {
  for (int64_t call = 0; call < calls; call++) {
    if (++s->turn == s->sets) s->turn = 0;
    const Buffers* b = &s->buffers[s->turn];
    if (r->touch) write_lines(b->input, s->input_bytes, call % 64);
    if (r->communicate) communicate(s, b);
    if (r->touch) touched_sum += read_lines(b->output, s->output_bytes);
  }
}

static double now_microseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1e6 + now.tv_nsec / 1e3;
}

static double time_per_call(Slot* s, const Request* r) {
  repeat(s, r, r->warmups);
  MPI_Barrier(MPI_COMM_WORLD);
  double began = now_microseconds();
  repeat(s, r, r->calls);
  return (now_microseconds() - began) / r->calls;
}

static size_t least(size_t a, size_t b) { return a < b ? a : b; }

static void fill(uint8_t* memory, size_t bytes, const uint8_t* tile, size_t tile_bytes) {
  for (size_t at = 0; at < bytes; at += tile_bytes) memcpy(memory + at, tile, least(tile_bytes, bytes - at));
}

static int64_t count_wrong(const uint8_t* memory, size_t bytes, const uint8_t* tile, size_t tile_bytes, int size) {
  int64_t wrong = 0;
  for (size_t at = 0; at < bytes; at += tile_bytes) {
    size_t length = least(tile_bytes, bytes - at);
    if (memcmp(memory + at, tile, length) == 0) continue;
    for (size_t i = 0; i < length; i += size) wrong += memcmp(memory + at + i, tile + i, size) != 0;
  }
  return wrong;
}

static int64_t check(const Slot* s, const Request* r) {
  int size;
  MPI_Type_size(s->type, &size);
  size_t part_bytes = (size_t)s->count * size, tile = r->output_tile, all_tiles = tile * r->output_parts;
  uint8_t *input = allocate(r->input_tile), *expected = allocate(all_tiles), *poison = allocate(all_tiles);
  if (!receive(input, r->input_tile) || !receive(expected, all_tiles)) fail("lost the referee");

  for (size_t i = 0; i < all_tiles; i++) poison[i] = ~expected[i];
  int64_t wrong = 0;
  for (const Buffers* b = s->buffers; b < s->buffers + s->sets; b++) {
    for (int part = 0; part < r->output_parts; part++) {
      fill(b->output + part * part_bytes, part_bytes, poison + part * tile, tile);
    }
    fill(b->input, s->input_bytes, input, r->input_tile);
    communicate(s, b);
    for (int part = 0; part < r->output_parts; part++) {
      wrong += count_wrong(b->output + part * part_bytes, part_bytes, expected + part * tile, tile, size);
    }
  }
  free(input);
  free(expected);
  free(poison);
  return wrong;
}

static void report_to_referee(void) {
  const char* path = getenv("BENCH_REFEREE");
  struct sockaddr_un address = {.sun_family = AF_UNIX};
  strncpy(address.sun_path, path ? path : "", sizeof address.sun_path - 1);
  referee = socket(AF_UNIX, SOCK_STREAM, 0);
  if (connect(referee, (struct sockaddr*)&address, sizeof address) != 0) fail("cannot reach the referee");
  uint64_t number = rank;
  reply(&number, sizeof number);
}

// Takes the core that Shoal's rank of this number has, before the MPI starts threads or touches memory.
static void bind_to_core(void) {
  const char *cores = getenv("BENCH_CORES"), *number = getenv("OMPI_COMM_WORLD_RANK");
  if (!number) number = getenv("PMI_RANK");
  if (!cores || !number) return;
  char* at = (char*)cores;
  for (int skipped = 0; skipped < atoi(number); skipped++) {
    at = strchr(at, ';') + 1;
    if (!*at) at = (char*)cores;
  }
  cpu_set_t set;
  CPU_ZERO(&set);
  for (; *at != ';'; at++) {
    int cpu = (int)strtol(at, &at, 10);
    CPU_SET(cpu, &set);
  }
  sched_setaffinity(0, sizeof set, &set);
}

int main(int argc, char** argv) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);  // A rank left inside a call would spin for good.
  bind_to_core();
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  report_to_referee();

  static Slot slots[kMaxSlots];
  for (Request request; receive(&request, sizeof request);) {
    if (request.slot >= kMaxSlots) fail("too many sizes: shorten --sizes");
    Slot* slot = &slots[request.slot];
    Outcome outcome = {0};
    if (request.verb == kPrepare) prepare(slot, &request);
    if (request.verb == kTime) outcome.microseconds = time_per_call(slot, &request);
    if (request.verb == kCheck) outcome.wrong = check(slot, &request);
    reply(&outcome, sizeof outcome);
  }
  return MPI_Finalize();
}
