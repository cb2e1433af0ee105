// Package shoal is a collective communication library: all-reduce and its relatives, for host memory
// and GPUs.
//
// A [Comm] is one rank's end of a communicator. [Init] makes one from the launcher's environment,
// [Local] makes several in one process, and [Join] serves programs with their own rendezvous.
//
// Every rank must make the same collective calls in the same order. Calls take the destination first,
// as copy does, and options last. A call returns when it is complete, unless it has the option
// [OnStream], [Async] or [InGroup].
//
// A bad argument gives an error that matches [ErrInvalid] and changes nothing. Any failure of a call
// that is under way, its context's end included, sticks to the communicator on all ranks, and is an
// [*Error] that names the ranks at fault.
package shoal
