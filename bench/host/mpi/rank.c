// One rank of an MPI peer: it sleeps on the referee's socket, and answers as ../rank.go does for Shoal.

#include <mpi.h>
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
enum { kRoot = 0, kLine = 64, kMaxSlots = 256 };

typedef struct {
  int64_t verb, slot;
  int64_t collective, type, count, input_bytes, output_bytes;
  int64_t warmups, calls, touch, communicate;
  int64_t salt, input_tile, output_tile, output_parts;
} Request;

typedef struct {
  double microseconds;
  int64_t wrong, allocations, algorithm, protocol;
} Outcome;

typedef struct {
  int collective, count;
  MPI_Datatype type;
  uint8_t *input, *output;
  size_t input_bytes, output_bytes;
} Slot;

static int rank, ranks, referee;
static volatile uint8_t touched_sum;

static _Noreturn void fail(const char* why) {
  fprintf(stderr, "MPI rank %d: %s\n", rank, why);
  MPI_Abort(MPI_COMM_WORLD, 1);
  exit(1);
}

static uint8_t* allocate(size_t bytes) {
  uint8_t* memory = malloc(bytes + 1);
  if (!memory) fail("out of memory: lower --sizes");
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

static int communicate(const Slot* s) {
  MPI_Comm world = MPI_COMM_WORLD;
  switch (s->collective) {
    case kAllReduce:
      return MPI_Allreduce(s->input, s->output, s->count, s->type, MPI_SUM, world);
    case kAllGather:
      return MPI_Allgather(s->input, s->count, s->type, s->output, s->count, s->type, world);
    case kReduceScatter:
      return MPI_Reduce_scatter_block(s->input, s->output, s->count, s->type, MPI_SUM, world);
    case kBroadcast:
      return MPI_Bcast(s->output, s->count, s->type, kRoot, world);
    case kReduce:
      return MPI_Reduce(s->input, s->output, s->count, s->type, MPI_SUM, kRoot, world);
    case kAllToAll:
      return MPI_Alltoall(s->input, s->count, s->type, s->output, s->count, s->type, world);
    case kGather:
      return MPI_Gather(s->input, s->count, s->type, s->output, s->count, s->type, kRoot, world);
    case kScatter:
      return MPI_Scatter(s->input, s->count, s->type, s->output, s->count, s->type, kRoot, world);
    default:
      return MPI_Sendrecv(s->input, s->count, s->type, (rank + 1) % ranks, 0, s->output, s->count, s->type,
                          (rank + ranks - 1) % ranks, 0, world, MPI_STATUS_IGNORE);
  }
}

static void prepare(Slot* s, const Request* r) {
  if (r->count > INT32_MAX) fail("MPI counts have 32 bits: lower --sizes");
  *s = (Slot){.collective = (int)r->collective,
              .count = (int)r->count,
              .type = datatype(r->type),
              .input = allocate(r->input_bytes),
              .input_bytes = r->input_bytes,
              .output_bytes = r->output_bytes};
  // MPI's broadcast has one buffer, so the root works in place, as Shoal's does.
  s->output = s->collective == kBroadcast && rank == kRoot ? s->input : allocate(r->output_bytes);
  communicate(s);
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

static void repeat(const Slot* s, const Request* r, int64_t calls) {
  for (int64_t call = 0; call < calls; call++) {
    if (r->touch) write_lines(s->input, s->input_bytes, call % 64);
    if (r->communicate) communicate(s);
    if (r->touch) touched_sum += read_lines(s->output, s->output_bytes);
  }
}

static double now_microseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1e6 + now.tv_nsec / 1e3;
}

static double time_per_call(const Slot* s, const Request* r) {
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
  for (int part = 0; part < r->output_parts; part++) {
    fill(s->output + part * part_bytes, part_bytes, poison + part * tile, tile);
  }
  fill(s->input, s->input_bytes, input, r->input_tile);
  communicate(s);
  int64_t wrong = 0;
  for (int part = 0; part < r->output_parts; part++) {
    wrong += count_wrong(s->output + part * part_bytes, part_bytes, expected + part * tile, tile, size);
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

int main(int argc, char** argv) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);  // A rank left inside a call would spin for good.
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
