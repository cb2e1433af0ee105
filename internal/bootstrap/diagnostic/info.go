// Package diagnostic explains why a rank cannot get into a rendezvous. The holder listens on a diagnostic socket, where
// any process that knows the place may compare itself with the holder. Nothing on that socket lets anyone in.
package diagnostic

import (
	"errors"
	"fmt"

	"github.com/shoal/shoal/internal/bootstrap/launcher"
	"github.com/shoal/shoal/internal/bootstrap/rendezvous"
	"github.com/shoal/shoal/internal/bootstrap/wire"
)

// Info is what a process says of itself and of the rendezvous that it wants.
type Info struct {
	Place    wire.Digest // equal for all jobs that could be taken for each other
	Occasion string
	Labels   launcher.Labels
	Who      string
	Process  string // tells processes apart where Who cannot
	User     int
	Rank     int
	Size     int
	Holds    bool
	OneHost  bool // the rendezvous has no port, so another user has no way in

	Overdue bool   // from a client: it has waited long enough to act on the answer
	Vacant  bool   // from a server: no process has the client's rank
	Joined  bool   // from a server: this is the process that got the client's rank
	Failure string // from a server: why the rendezvous has ended
}

// Finding is what one process concludes from another's Info.
type Finding struct {
	Err error
	// Final means that waiting is of no use. Otherwise the two may be different jobs, which are both slow.
	Final bool
}

// ErrRival is wrapped by the finding that another process has this one's rank.
var ErrRival = fmt.Errorf("%w: two processes claim one rank", rendezvous.ErrConflict)

func (i Info) sameJob(theirs Info) bool {
	return i.Occasion == theirs.Occasion && i.User == theirs.User && i.Labels.Contrast(theirs.Labels) == ""
}

// judge compares this process with another, on either end of the socket. vacant says that the client's rank is still free.
func (i Info) judge(theirs Info, vacant bool) Finding {
	who, contrast := wire.Printable(theirs.Who), wire.Printable(i.Labels.Contrast(theirs.Labels))
	switch {
	case theirs.Joined || i.Holds && theirs.Holds:
		if i.sameJob(theirs) && i.Rank == theirs.Rank && i.Process != theirs.Process && theirs.Failure == "" {
			if theirs.Joined { // this may be a second run, which is free to use the port
				who += ", whose job has already started,"
			}
			return Finding{fmt.Errorf("%w, %s and %s: give every process its own rank, and every job its own port", ErrRival, who, i.Who), !theirs.Joined}
		}
	case !vacant || i.Occasion != theirs.Occasion:
	case theirs.Failure != "":
		if i.sameJob(theirs) {
			return Finding{fmt.Errorf("%s came after the rendezvous had failed (%s): start all ranks again, and closer together or with a longer timeout",
				i.Who, wire.Printable(theirs.Failure)), true}
		}
	case i.Size != theirs.Size:
	case contrast != "":
		return Finding{Err: fmt.Errorf("%s has the same port but belongs to another job, because %s", who, contrast)}
	case i.User != theirs.User && i.OneHost && theirs.OneHost:
		return Finding{errors.New(wire.OtherUser(who, theirs.User)), true}
	}
	return Finding{}
}
