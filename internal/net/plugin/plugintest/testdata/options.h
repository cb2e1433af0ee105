// What the compiler's -D flags can change.

#ifndef VERSION
#define VERSION 12
#endif

// Completes at once and moves nothing, to measure a kernel and its proxy alone. Results are then wrong.
#ifndef MOVES_NOTHING
#define MOVES_NOTHING 0
#endif

// The file that gets counts, and the rules that were broken. Empty is none.
#ifndef REPORT
#define REPORT ""
#endif

// Leaves out the rules that only some plugins have, which NCCL does not keep.
#ifndef LENIENT
#define LENIENT 0
#endif

#ifndef NAME
#define NAME (MOVES_NOTHING ? "Nothing" : "Loopback")
#endif

// At most 8. PCI_PATHS is a list of strings.
#ifndef ADAPTERS
#define ADAPTERS 1
#endif
#ifndef PCI_PATHS
#define PCI_PATHS NULL
#endif
#ifndef MBPS
#define MBPS 400000
#endif
#ifndef LONGEST_MESSAGE
#define LONGEST_MESSAGE (1 << 30)
#endif
#ifndef UNPACKING
#define UNPACKING 0
#endif

// Only emulated GPUs have memory that sockets can move.
#ifndef MEMORY_KINDS
#define MEMORY_KINDS (MOVES_NOTHING ? kHost | kDevice | kDmaBuf : kHost)
#endif

// With LATE_WRITES, what is received for a GPU reaches its memory only by a flush. FORCE_FLUSH only asks for one.
#ifndef LATE_WRITES
#define LATE_WRITES 0
#endif
#ifndef FORCE_FLUSH
#define FORCE_FLUSH 0
#endif

// The nanoseconds that each adapter takes for a byte, as a list.
#ifndef PACES
#define PACES 0
#endif

// The function of this name, in NCCL's spelling, fails once it has been called FAILS_AFTER times. "regMr:device" is
// regMr of a GPU's memory. FAILING_ADAPTER limits that to one adapter.
#ifndef FAILS
#define FAILS ""
#endif
#ifndef FAILS_AFTER
#define FAILS_AFTER 0
#endif
#ifndef FAILING_ADAPTER
#define FAILING_ADAPTER -1
#endif

// What init puts in the environment, as NAME=VALUE, and a variable whose value it reports.
#ifndef SETS
#define SETS ""
#endif
#ifndef READS
#define READS ""
#endif

// Takes no call once its handler of exit has begun, which lasts a while.
#ifndef ENDS_AT_EXIT
#define ENDS_AT_EXIT 0
#endif
