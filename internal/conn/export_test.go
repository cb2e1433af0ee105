package conn

import (
	"unsafe"

	"github.com/shoal/shoal/internal/algo"
	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/engine/gpu/kernels"
)

// These are for the tests of package conn_test.
var H100, B200, MI300X, MI355X, Separate = h100, b200, mi300x, mi355x, separate

// Footprint returns what a rank's table would allocate for some needs, its queues across the network, and their peers.
func Footprint(s Sizes, transports Transports, rank int, needs []Need) (bytes, queues, peers int) {
	t := &Table{Sizes: s, Transports: transports, rank: rank, machine: transports.Machine(rank)}
	t.flags = newFlags(&s, len(t.machine))
	bytes, _ = t.describeRegion(regionKey{deviceFlags, rank})
	distant := map[int]bool{}
	for _, need := range t.lacking(needs) {
		if t.To(need.Peer) == algo.Network {
			queues, distant[need.Peer] = queues+1, true
			bytes += Queue{1, s.NetworkSlotBytes}.bytes() + 2*int(unsafe.Sizeof(kernels.Fifo{}))
		} else if !need.Sends {
			length, _ := t.describeRegion(regionKey{need.Use, need.Peer})
			bytes += length
		}
	}
	return bytes + t.directoryBytes() + (2*len(t.machine)+call.RoundUp(len(distant), columnsAtOnce))*s.columnBytes(), queues, len(distant)
}
