// A wire of TCP on the loopback interface. No function blocks. They return 1 when done, 0 if not yet, or -1 and errno.
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

typedef struct sockaddr_in Address;

typedef struct {
  int fd;
} Wire;

static int wire_outcome(void) { return errno == EAGAIN || errno == EINTR || errno == EINPROGRESS ? 0 : -1; }

static int wire_open(Wire* w) {
  int on = 1;
  w->fd = socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
  return w->fd < 0 || setsockopt(w->fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on) ? -1 : 1;
}

static int wire_listen(Wire* w, Address* a) {
  socklen_t length = sizeof *a;
  *a = (Address){.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
  if (wire_open(w) < 0 || bind(w->fd, (void*)a, length) || listen(w->fd, 1)) return -1;
  return getsockname(w->fd, (void*)a, &length) ? -1 : 1;
}

static int wire_connect(Wire* w, const Address* a) {
  Address local = {.sin_family = AF_INET, .sin_port = a->sin_port, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
  if (w->fd < 0 && wire_open(w) < 0) return -1;
  if (connect(w->fd, (void*)&local, sizeof local) == 0 || errno == EISCONN) return 1;
  return errno == EALREADY ? 0 : wire_outcome();
}

static int wire_accept(Wire* listener, Wire* w) {
  w->fd = accept4(listener->fd, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
  return w->fd < 0 ? wire_outcome() : 1;
}

// Moves the part of a message that starts at first, of which *moved counts the whole.
static int wire_part(Wire* w, bool sending, char* part, size_t bytes, size_t first, size_t* moved) {
  while (*moved < first + bytes) {
    size_t at = *moved - first;
    ssize_t n = sending ? send(w->fd, part + at, bytes - at, MSG_NOSIGNAL) : recv(w->fd, part + at, bytes - at, 0);
    if (n == 0) errno = ECONNRESET;
    if (n <= 0) return wire_outcome();
    *moved += n;
  }
  return 1;
}

static int wire_move(Wire* w, bool sending, Message* m) {
  int outcome = wire_part(w, sending, (char*)&m->envelope, sizeof m->envelope, 0, &m->moved);
  if (outcome != 1) return outcome;
  if (m->envelope.bytes > m->room) return errno = EMSGSIZE, -1;
  return wire_part(w, sending, m->data, m->envelope.bytes, sizeof m->envelope, &m->moved);
}

static void wire_close(Wire* w) {
  if (w->fd >= 0) close(w->fd);
}
