// Package shoal is a collective communication library: all-reduce and its relatives, for host memory and GPUs.
//
// A [Comm] is one rank's end of a communicator. [Init] makes one from the launcher's environment, [Local] makes several in
// one process, and [Join] serves programs that start their ranks themselves.
//
// Every rank must make the same collective calls in the same order. Calls take the destination first, as copy does, and
// options last. A call returns when it is complete, unless it has the option [OnStream], [Async] or [InGroup].
//
// A bad argument gives an error that matches [ErrInvalid] and changes nothing. If a call fails while it is under way, as it
// does when its context ends, the communicator has failed for good, on all ranks. Every later call returns that error, which
// is an [*Error] that names the ranks at fault.
package shoal
