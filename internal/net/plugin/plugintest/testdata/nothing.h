// A wire that moves no data, with the functions of sockets.h. The receiver learns each message's length through shared
// memory, with no system call. Only messages short enough to be headers, in host memory, keep their contents.
#include <sys/mman.h>

enum { kHeaderBytes = 48, kRingEntries = 64 };

typedef struct {
  _Alignas(64) atomic_uint written;
  _Alignas(64) atomic_uint read;
  atomic_bool connected;
  struct {
    _Alignas(64) Envelope envelope;
    char header[kHeaderBytes];
  } entries[kRingEntries];
} Ring;

typedef struct {
  int process, fd;
} Address;

typedef struct {
  int fd;
  Ring* ring;
} Wire;

static int wire_map(Wire* w) {
  void* ring = mmap(NULL, sizeof(Ring), PROT_READ | PROT_WRITE, MAP_SHARED, w->fd, 0);
  if (ring == MAP_FAILED) return -1;
  w->ring = ring;
  return 1;
}

static int wire_listen(Wire* w, Address* a) {
  w->fd = memfd_create("net-plugin", MFD_CLOEXEC);
  *a = (Address){getpid(), w->fd};
  return w->fd < 0 || ftruncate(w->fd, sizeof(Ring)) ? -1 : wire_map(w);
}

static int wire_connect(Wire* w, const Address* a) {
  char path[64];
  snprintf(path, sizeof path, "/proc/%d/fd/%d", a->process, a->fd);
  w->fd = open(path, O_RDWR | O_CLOEXEC);
  if (w->fd < 0 || wire_map(w) < 0) return -1;
  w->ring->connected = true;
  return 1;
}

static int wire_accept(Wire* listener, Wire* w) {
  if (!listener->ring->connected) return 0;
  *w = *listener;
  *listener = (Wire){.fd = -1};
  return 1;
}

static int wire_move(Wire* w, bool sending, Message* m) {
  Ring* ring = w->ring;
  unsigned written = ring->written, read = ring->read;
  if (written - read == (sending ? kRingEntries : 0)) return 0;
  __auto_type entry = &ring->entries[(sending ? written : read) % kRingEntries];
  if (!sending) m->envelope = entry->envelope;
  if (m->envelope.bytes > m->room) return errno = EMSGSIZE, -1;
  size_t kept = m->on_device || m->envelope.bytes > kHeaderBytes ? 0 : m->envelope.bytes;
  if (sending) {
    entry->envelope = m->envelope;
    memcpy(entry->header, m->data, kept);
    ring->written = written + 1;
  } else {
    memcpy(m->data, entry->header, kept);
    ring->read = read + 1;
  }
  return 1;
}

static void wire_close(Wire* w) {
  if (w->ring) munmap(w->ring, sizeof(Ring));
  if (w->fd >= 0) close(w->fd);
}
