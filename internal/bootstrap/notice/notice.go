// Package notice explains why a rank cannot get into a rendezvous. The holder keeps a board, where any process
// that knows the place may compare itself with the holder. Nothing on a board lets anyone in.
package notice

import (
	"errors"
	"fmt"

	"github.com/shoal/shoal/internal/bootstrap/gather"
	"github.com/shoal/shoal/internal/bootstrap/launcher"
	"github.com/shoal/shoal/internal/bootstrap/wire"
)

// Notice is what a process says of itself and of the rendezvous that it wants.
type Notice struct {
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

	Overdue bool   // from a visitor: it has waited long enough to act on the answer
	Vacant  bool   // from a board: the visitor's seat is free
	Joined  bool   // from a board: this is the process that got the visitor's seat
	Failure string // from a board: why the rendezvous has ended
}

// Finding is what one process concludes from another's notice.
type Finding struct {
	Err error
	// Final means that waiting is of no use. Otherwise the two may be different jobs, which are both slow.
	Final bool
}

// ErrRival is wrapped by the finding that another process has this one's rank.
var ErrRival = fmt.Errorf("%w: two processes claim one rank", gather.ErrConflict)

func (n Notice) sameJob(theirs Notice) bool {
	return n.Occasion == theirs.Occasion && n.User == theirs.User && n.Labels.Contrast(theirs.Labels) == ""
}

// judge works for both sides, given whether the visitor's seat is free.
func (n Notice) judge(theirs Notice, vacant bool) Finding {
	who, contrast := wire.Printable(theirs.Who), wire.Printable(n.Labels.Contrast(theirs.Labels))
	switch {
	case theirs.Joined || n.Holds && theirs.Holds:
		if n.sameJob(theirs) && n.Rank == theirs.Rank && n.Process != theirs.Process && theirs.Failure == "" {
			if theirs.Joined { // this may be a second run, which is free to use the port
				who += ", whose job has already started,"
			}
			return Finding{fmt.Errorf("%w, %s and %s: give every process its own rank, and every job its own port", ErrRival, who, n.Who), !theirs.Joined}
		}
	case !vacant || n.Occasion != theirs.Occasion:
	case theirs.Failure != "":
		if n.sameJob(theirs) {
			return Finding{fmt.Errorf("%s came after the rendezvous had failed (%s): start all ranks again, and closer together or with a longer timeout",
				n.Who, wire.Printable(theirs.Failure)), true}
		}
	case n.Size != theirs.Size:
	case contrast != "":
		return Finding{Err: fmt.Errorf("%s has the same port but belongs to another job, because %s", who, contrast)}
	case n.User != theirs.User && n.OneHost && theirs.OneHost:
		return Finding{errors.New(wire.OtherUser(who, theirs.User)), true}
	}
	return Finding{}
}
