// A net plugin for tests, which often answers "call again" and refuses calls that break the rules. See options.h.
//
//   cc -O2 -shared -fPIC -DVERSION=12 -o libnccl-net.so plugin.c
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "abi.h"

typedef struct {
  uint32_t bytes;
  int tag;
} Envelope;

typedef struct {
  Envelope envelope;
  char* data;
  size_t room, moved;
  bool on_device;
} Message;

#if MOVES_NOTHING
#include "nothing.h"
#else
#include "sockets.h"
#endif

typedef enum { kContext = 0x5ea0, kListener, kConnecting, kSender, kReceiver, kClosed } Kind;

typedef struct {
  Kind kind;
  int traffic_class;
  atomic_int open;
} Context;

typedef struct Region {
  struct Region* next;
  char* start;
  size_t bytes;
  int kind;
} Region;

// What LATE_WRITES has yet to put in its place.
typedef struct Late {
  struct Late* next;
  char* place;
  size_t bytes;
  char data[];
} Late;

typedef struct {
  struct End* end;
  bool live, is_flush;
  int tag;
  int64_t due;
  Late* late;
  Message message;
} Request;

// A listener, or one end of a connection. It is never freed, so that a use after its close is seen.
typedef struct End {
  Kind kind;
  Context* context;
  int adapter;
  pthread_t thread;
  const void* handle;
  Wire wire;
  bool accepted;
  Region* regions;
  Late* late;
  // Requests are posted, then moved, then tested. The rings are long, so that a dead request stays dead for a while.
  Request requests[2 * kMaxRequests], flushes[2 * kMaxRequests];
  unsigned posted, moved, tested, flushes_posted, random;
  int64_t busy_until;
  long bytes, device_bytes, again, flushed;
} End;

typedef struct {
  Address address;
  End* connecting;
  char unused[kHandleBytes - sizeof(Address) - sizeof(End*) - 1], last;
} Handle;
_Static_assert(sizeof(Handle) == kHandleBytes, "a caller must carry all of a handle");

static const int64_t paces[8] = {PACES};
static Logger* logger;
static atomic_int starts, contexts, failing_calls;
static atomic_bool exited;
#if VERSION < 11
static Context only_context = {kContext, -1};
#endif

static void report(const char* key, const char* value) {
  int fd = *REPORT ? open(REPORT, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0600) : -1;
  if (fd < 0) return;
  dprintf(fd, "%s %s\n", key, value);
  close(fd);
}

static void count(const char* key, long value) {
  char text[32];
  snprintf(text, sizeof text, "%ld", value);
  report(key, text);
}

#define WARN(...) logger(kWarn, ~0ul, __func__, __LINE__, "NET/Loopback: " __VA_ARGS__)
#define RULE(holds, text) \
  if (!(holds)) return report("broken", text), WARN("%s", text), kInvalidUsage
#define OWN_RULE(holds, text) RULE(LENIENT || (holds), text)
#define USE(end, is_right_kind)                                  \
  RULE(!exited, "a call came after the handler of exit");        \
  RULE((end) && (is_right_kind), "a call got the wrong object"); \
  OWN_RULE(pthread_equal((end)->thread, pthread_self()), "an object changed threads")
#define MAY_FAIL(function, adapter) \
  if (fails(function, adapter)) return WARN("%s was told to fail", function), kSystemError
#define WIRE(outcome) \
  if ((outcome) < 0) return WARN("the wire failed: %s", strerror(errno)), kRemoteError

static bool fails(const char* function, int adapter) {
  return *FAILS && !strcmp(function, FAILS) && (FAILING_ADAPTER < 0 || adapter == FAILING_ADAPTER) &&
         failing_calls++ >= FAILS_AFTER;
}

// Says so at an end's first call, and then at one in four.
static bool call_again(End* e) {
  bool again = !MOVES_NOTHING && e->random >> 30 == 0;
  e->random = e->random * 1664525 + 1813904223;
  e->again += again;
  return again;
}

static int64_t now(void) {
  struct timespec t;
  clock_gettime(CLOCK_MONOTONIC, &t);
  return t.tv_sec * 1000000000ll + t.tv_nsec;
}

static void linger(void) {
  exited = true;
  count("exits", 1);
  usleep(100000);
}

static int start(FROM_11(void** made, uint64_t id, Config* config, ) Logger* log FROM_10(, Profiler* profiler)) {
  logger = log;
  MAY_FAIL("init", -1);
  // aws-ofi-nccl counts on being unloaded after its last context.
  OWN_RULE(starts++ == 0 || contexts > 0, "init was called again");
  FROM_10(OWN_RULE(profiler && profiler(NULL, 0, NULL, 0, NULL) == kSuccess, "the profiler cannot be called"));
#if VERSION >= 11
  Context* c = *made = calloc(1, sizeof *c);
  c->kind = kContext, c->traffic_class = config->traffic_class;
  contexts++;
  count("id", (long)id);
#endif
  if (ENDS_AT_EXIT) atexit(linger);
  if (*SETS) putenv(SETS);
  if (getenv(READS)) report("read", getenv(READS));
  count("starts", 1);
  logger(kInfo, kNetSubsystem, __func__, __LINE__, "NET/Loopback: version %d has %d adapters", VERSION, ADAPTERS);
  return kSuccess;
}

#if VERSION >= 11
static int end(Context* c) {
  RULE(c && c->kind == kContext, "finalize got no context");
  OWN_RULE(c->open == 0, "finalize came before a close");
  c->kind = kClosed;
  contexts--;
  count("ends", 1);
  return kSuccess;
}
#endif

static int count_adapters(int* n) { return *n = ADAPTERS, kSuccess; }

static int describe(int adapter, Properties* p) {
  static const char* const names[] = {"loop0", "loop1", "loop2", "loop3", "loop4", "loop5", "loop6", "loop7"};
  static const char* const paths[8] = {PCI_PATHS};
  RULE(adapter >= 0 && adapter < ADAPTERS, "there is no such adapter");
  *p = (Properties){.name = names[adapter], .pci_path = paths[adapter], .guid = 0xabc0 + adapter};
  p->memory_kinds = MEMORY_KINDS, p->mbps = MBPS, p->port = 3, p->latency = 7;
  p->most_connections = 4321, p->most_grouped = 1, p->unpacking = UNPACKING;
#if VERSION >= 9
  p->force_flush = FORCE_FLUSH, p->fused_count = 1, p->fused[0] = adapter;
  p->longest_message = LONGEST_MESSAGE, p->longest_collective = 1 << 29;
#endif
  FROM_11(p->most_requests_in_one = 1);
#if VERSION >= 12
  p->rail = p->plane = -1;
#endif
  return kSuccess;
}

static End* new_end(Kind kind, Context* context, int adapter) {
  End* e = calloc(1, sizeof *e);
  e->kind = kind, e->context = context, e->adapter = adapter, e->thread = pthread_self(), e->wire.fd = -1;
  return e;
}

static int start_listening(FROM_11(Context* context, ) int adapter, Handle* handle, End** made) {
#if VERSION < 11
  Context* context = &only_context;
#endif
  RULE(context && context->kind == kContext && adapter >= 0 && adapter < ADAPTERS, "listen got wrong arguments");
  MAY_FAIL("listen", adapter);
  End* e = new_end(kListener, context, adapter);
  *handle = (Handle){.last = 1};
  WIRE(wire_listen(&e->wire, &handle->address));
  context->open++;
  return *made = e, kSuccess;
}

static int try_connect(FROM_11(Context* context, ) int adapter, ONLY_10(Config* config, ) Handle* handle, End** made,
                       void** for_kernel) {
#if VERSION < 11
  Context* context = &only_context;
#endif
  RULE(context && context->kind == kContext && adapter >= 0 && adapter < ADAPTERS, "connect got wrong arguments");
  RULE(handle->last == 1, "a handle was cut short");
  OWN_RULE(for_kernel, "connect got no place for a kernel's handle");
  MAY_FAIL("connect", adapter);
  *made = NULL;
  if (!handle->connecting) {
    handle->connecting = new_end(kConnecting, context, adapter);
    handle->connecting->handle = handle;
  }
  End* e = handle->connecting;
  USE(e, e->kind == kConnecting);
  OWN_RULE(e->handle == handle, "a handle moved");
  int outcome = call_again(e) ? 0 : wire_connect(&e->wire, &handle->address);
  WIRE(outcome);
  if (outcome == 0) return kSuccess;
  int traffic_class = context->traffic_class;
  ONLY_10(traffic_class = config->traffic_class);
  count("traffic_class", traffic_class);
  context->open++;
  e->kind = kSender;
  return *made = e, kSuccess;
}

static int try_accept(End* listener, End** made, void** for_kernel) {
  USE(listener, listener->kind == kListener);
  RULE(!listener->accepted, "a listener was used twice");
  OWN_RULE(for_kernel, "accept got no place for a kernel's handle");
  MAY_FAIL("accept", listener->adapter);
  *made = NULL;
  Wire wire;
  int outcome = call_again(listener) ? 0 : wire_accept(&listener->wire, &wire);
  WIRE(outcome);
  if (outcome == 0) return kSuccess;
  *made = new_end(kReceiver, listener->context, listener->adapter);
  (*made)->wire = wire;
  listener->accepted = true;
  listener->context->open++;
  return kSuccess;
}

static bool is_connection(End* e) { return e->kind == kSender || e->kind == kReceiver; }

static int add_region(End* e, char* data, size_t bytes, int kind, const char* counted_as, Region** made) {
  RULE(data && bytes > 0 && (kind == kHost || kind == kDevice), "a registration got wrong arguments");
  *made = malloc(sizeof(Region));
  **made = (Region){e->regions, data, bytes, kind};
  e->regions = *made;
  count(counted_as, 1);
  return kSuccess;
}

static int register_memory(End* e, char* data, size_t bytes, int kind, Region** made) {
  USE(e, is_connection(e));
  RULE(kind & (MEMORY_KINDS), "a kind of memory was registered that the adapter does not take");
  MAY_FAIL("regMr", e->adapter);
  if (kind == kDevice) MAY_FAIL("regMr:device", e->adapter);
  return add_region(e, data, bytes, kind, kind == kHost ? "host_regions" : "peer_memory_regions", made);
}

static int register_dmabuf(End* e, char* data, size_t bytes, int kind, uint64_t offset, int fd, Region** made) {
  USE(e, is_connection(e));
  RULE(kind == kDevice && (kDmaBuf & (MEMORY_KINDS)), "a dma-buf was registered that the adapter does not take");
  RULE(((uintptr_t)data | bytes | offset) % getpagesize() == 0, "a dma-buf is not whole pages");
  // The emulator's holds the address of its offset zero.
  char* origin;
  RULE(MOVES_NOTHING || (pread(fd, &origin, sizeof origin, 0) == sizeof origin && origin + offset == data),
       "a dma-buf does not stand for its address");
  MAY_FAIL("regMrDmaBuf", e->adapter);
  return add_region(e, data, bytes, kind, "dmabuf_regions", made);
}

// Returns the pointer to a region, or else to null.
static Region** find_region(End* e, Region* region) {
  Region** link = &e->regions;
  while (*link && *link != region) link = &(*link)->next;
  return link;
}

static bool covers(End* e, Region* r, char* data, size_t bytes) {
  return *find_region(e, r) && data >= r->start && data + (LENIENT ? 0 : bytes) <= r->start + r->bytes;
}

static int deregister(End* e, Region* region) {
  USE(e, is_connection(e));
  Region** link = find_region(e, region);
  RULE(*link, "deregMr got no region of its connection");
  *link = region->next;
  free(region);
  return kSuccess;
}

// Data moves only while its connection is called.
static int move(End* e) {
  for (; e->moved != e->posted; e->moved++) {
    Request* r = &e->requests[e->moved % (2 * kMaxRequests)];
    int outcome = r->due && now() < r->due ? 0 : wire_move(&e->wire, e->kind == kSender, &r->message);
    if (outcome != 1) return outcome;
  }
  return 1;
}

static int post(End* e, char* data, size_t bytes, int tag, Region* region, Request** made) {
  RULE(covers(e, region, data, bytes), "a message is outside its region");
  RULE(bytes <= LONGEST_MESSAGE, "a message is too long");
  RULE(e->posted - e->tested < kMaxRequests, "a connection has too many requests");
  *made = NULL;
  if (call_again(e)) return kSuccess;
  Request* r = *made = &e->requests[e->posted++ % (2 * kMaxRequests)];
  *r = (Request){.end = e, .live = true, .tag = tag};
  r->message = (Message){{bytes, tag}, data, bytes, .on_device = region->kind == kDevice};
  if (paces[e->adapter]) {
    int64_t posted = now();
    r->due = e->busy_until = (posted > e->busy_until ? posted : e->busy_until) + bytes * paces[e->adapter];
  }
  if (LATE_WRITES && e->kind == kReceiver && region->kind == kDevice) {
    r->late = malloc(sizeof(Late) + bytes);
    r->late->place = data, r->message.data = r->late->data;
  }
  return kSuccess;
}

static int start_send(End* e, char* data, Length bytes, int tag, Region* region,
                      FROM_10(void* event, ) Request** made) {
  USE(e, e->kind == kSender);
  MAY_FAIL("isend", e->adapter);
  int result = post(e, data, bytes, tag, region, made);
  if (result == kSuccess) WIRE(move(e));
  return result;
}

static int start_receive(End* e, int n, char** data, Length* bytes, int* tags, Region** regions,
                         FROM_10(void** events, ) Request** made) {
  USE(e, e->kind == kReceiver);
  RULE(n == 1, "receives were grouped");
  OWN_RULE(!*made, "irecv was allowed to skip a completion");
  FROM_10(OWN_RULE(events && !*events, "irecv got no list of the profiler's events"));
  MAY_FAIL("irecv", e->adapter);
  return post(e, *data, *bytes, *tags, *regions, made);
}

static int start_flush(End* e, int n, char** data, int* bytes, Region** regions, Request** made) {
  USE(e, e->kind == kReceiver);
  RULE(n == 1 && covers(e, *regions, *data, *bytes), "a flush is outside its region");
  MAY_FAIL("iflush", e->adapter);
  Request* r = &e->flushes[e->flushes_posted++ % (2 * kMaxRequests)];
  RULE(!r->live, "flushes were never tested");
  *r = (Request){.end = e, .live = true, .is_flush = true};
  Late** link = &e->late;
  while (*link && (*link)->place != *data) link = &(*link)->next;
  if ((r->late = *link)) *link = r->late->next;
  return *made = r, kSuccess;
}

static void finish_flush(Request* r) {
  if (r->late) memcpy(r->late->place, r->late->data, r->late->bytes);
  free(r->late);
  r->late = NULL, r->live = false;
  r->end->flushed++;
}

static int test(Request* r, int* done, int* bytes) {
  RULE(r && r->live, "a dead request was tested");
  End* e = r->end;
  USE(e, is_connection(e));
  MAY_FAIL("test", e->adapter);
  *done = 0;
  if (call_again(e)) return kSuccess;
  if (r->is_flush) return finish_flush(r), *done = 1, kSuccess;
  bool oldest = r == &e->requests[e->tested % (2 * kMaxRequests)];
  OWN_RULE(oldest, "requests were tested out of order");
  // What arrived before the peer left is still delivered.
  int outcome = move(e);
  if (e->tested == e->moved) WIRE(outcome);
  if (e->tested == e->moved || !oldest) return kSuccess;
  Envelope envelope = r->message.envelope;
  RULE(envelope.tag == r->tag, "a message has another tag than its receive");
  if (r->late) {
    r->late->bytes = envelope.bytes, r->late->next = e->late;
    e->late = r->late, r->late = NULL;
  }
  e->tested++, e->bytes += envelope.bytes, e->device_bytes += r->message.on_device ? envelope.bytes : 0;
  r->live = false, *done = 1;
  // Real plugins need not give a send's length.
  if (bytes && e->kind == kReceiver) *bytes = envelope.bytes;
  return kSuccess;
}

static int consumed(End* e, int n, Request* r) {
  USE(e, e->kind == kReceiver);
  OWN_RULE(n == 1 && r->end == e && !r->live, "irecvConsumed got no finished receive");
  return kSuccess;
}

static int close_end(End* e, Kind kind) {
  USE(e, e->kind == kind);
  OWN_RULE(!e->regions, "a connection was closed before its regions");
  // So does aws-ofi-nccl.
  if (e->posted != e->tested) WARN("closing with requests in flight");
  if (kind != kListener) {
    char key[32];
    snprintf(key, sizeof key, "%s_by_%d", kind == kSender ? "sent" : "received", e->adapter);
    count(key, e->bytes);
    count(kind == kSender ? "sent" : "received", e->bytes);
    count(kind == kSender ? "sent_from_device" : "received_on_device", e->device_bytes);
    count("flushes", e->flushed);
    count("again", e->again);
  }
  wire_close(&e->wire);
  e->kind = kClosed;
  e->context->open--;
  return kSuccess;
}

static int close_sender(End* e) { return close_end(e, kSender); }
static int close_receiver(End* e) { return close_end(e, kReceiver); }
static int close_listener(End* e) { return close_end(e, kListener); }

const Plugin PLUGIN_SYMBOL(VERSION) = {
    .name = NAME,
    .start = start,
    .count = count_adapters,
    .describe = describe,
    .listen = start_listening,
    .connect = try_connect,
    .accept = try_accept,
    .register_memory = register_memory,
    .register_dmabuf = register_dmabuf,
    .deregister = deregister,
    .send = start_send,
    .receive = start_receive,
    .flush = start_flush,
    .test = test,
    .close_sender = close_sender,
    .close_receiver = close_receiver,
    .close_listener = close_listener,
    .consumed = consumed,
#if VERSION >= 11
    .end = end,
#endif
};
