// Four streams and an event that have state, and treat captures as the least forgiving releases of ROCm do.
// Where a real runtime would crash, these give hipErrorUnknown.

// The same values as in capture_test.go. An event is reached at the kLooks'th look after its record.
enum { kFirstLive = 0x60, kLiveStreams = 4, kLiveEvent = 0xf0, kLooks = 3 };

typedef struct {
  hipGraphNode_t list[8];
  size_t count;
} Nodes;

typedef struct Live {
  int capture, is_origin, destroyed;
  struct Live* children[kLiveStreams];
  Nodes last;
} Live;

static Live live[kLiveStreams];
static struct {
  Live* stream;
  int captured, looks_left;
  Nodes nodes;
} live_event;
static int captures, capturing;
static uintptr_t nodes_made;

static Live* live_stream(hipStream_t stream) {
  const uintptr_t index = (uintptr_t)stream - kFirstLive;
  return index < kLiveStreams ? &live[index] : NULL;
}

static hipError_t add_nodes(Live* s, const hipGraphNode_t* nodes, size_t count) {
  for (size_t i = 0; i < count; i++) {
    size_t at = 0;
    while (at < s->last.count && s->last.list[at] != nodes[i]) at++;
    s->last.list[at] = nodes[i];
    s->last.count += at == s->last.count;
  }
  return hipSuccess;
}

static hipError_t live_launch(Live* s) {
  s->last = (Nodes){{(hipGraphNode_t)++nodes_made}, 1};
  return hipSuccess;
}

static hipError_t live_record(Live* s) {
  live_event.stream = s;
  live_event.captured = s->capture;
  live_event.looks_left = kLooks;
  if (s->last.count) live_event.nodes = s->last;  // ROCm 6 otherwise keeps the old ones
  return hipSuccess;
}

static hipError_t live_progress(void) { return --live_event.looks_left > 0 ? hipErrorNotReady : hipSuccess; }

static hipError_t live_wait(Live* s) {
  Live* from = live_event.stream;
  if (from->destroyed) return hipErrorUnknown;  // ROCm 6.0 and 6.1
  if (!live_event.captured) return from->capture ? hipErrorStreamCaptureIsolation : hipSuccess;
  if (!s->is_origin) {
    s->capture = from->capture;
    from->children[s - live] = s;
  }
  return add_nodes(s, live_event.nodes.list, live_event.nodes.count);
}

static hipError_t live_begin(Live* s) {
  *s = (Live){.capture = ++captures, .is_origin = capturing = 1};
  return hipSuccess;
}

static hipError_t live_end(Live* s, int depth) {
  if (depth > kLiveStreams) return hipErrorUnknown;
  for (int i = 0; i < kLiveStreams; i++) {
    if (s->children[i] && live_end(s->children[i], depth + 1)) return hipErrorUnknown;
  }
  *s = (Live){0};
  capturing = 0;
  return hipSuccess;
}

// ROCm 6.0 ignores the thread's mode.
static hipError_t live_synchronize(void) { return capturing ? hipErrorStreamCaptureUnsupported : hipSuccess; }
