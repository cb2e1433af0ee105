package gpu

import (
	"slices"

	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/conn"
	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/engine/gpu/kernels"
	"github.com/shoal/shoal/internal/mem"
	"github.com/shoal/shoal/internal/memory"
)

// programBytes is the room for programs that an engine starts with, and the least that it adds.
const programBytes = 1 << 20

// program is what the engine makes of a route, for the interpreter or for a fused kernel.
type program struct {
	// channels has the slots that each uses, for its first block. The first so many blocks are connected.
	channels   [][]conn.Need
	connected  int
	transports conn.TransportSet
	// rosters lists the ranks in a block's table: one list for all channels, or else one for each. It is nil if the table
	// has the machine's ranks.
	rosters [][]int
	// route is nil unless the interpreter runs it, and rails are for the two-shot kernel across hosts.
	route *call.Route
	rails [2]kernels.Rail

	// Its records, and then its rosters, wait in pinned memory once it has been launched.
	address, pinned         driver.Ptr
	records, members, bytes int
	// installed says that it has been copied to the device. A copy inside a graph does not count: the
	// graph may never run.
	installed bool
	capture   uint64
}

// runsRounds reports whether a kernel uses the queues without reading the route's program.
func runsRounds(k call.Kernel) bool { return k == call.TwoShot || k == call.Exchange }

// programOf needs the engine's lock.
func (e *Engine) programOf(c *call.Call) *program {
	made := &e.allPairs
	if c.Route != nil {
		if c.Route.Compiled == nil {
			c.Route.Compiled = new([2]*program)
		}
		made = &c.Route.Compiled.(*[2]*program)[flag(runsRounds(c.Kernel))]
	}
	if *made == nil {
		*made = compile(e.sizes, e.table.Transports, e.rank, c)
	}
	return *made
}

func compile(s *conn.Sizes, transports conn.Transports, rank int, c *call.Call) *program {
	p := &program{channels: channelNeeds(s, rank, c)}
	for _, need := range slices.Concat(p.channels...) {
		if need.Peer != rank {
			p.transports[transports.Between(rank, need.Peer)] = true
		}
	}
	if !runsRounds(c.Kernel) {
		p.route = c.Route
	}
	switch {
	case acrossHosts(s, c):
		p.joinRails(s, rank, c.Route.Program)
	case len(transports.Machine(rank)) == s.Ranks:
	case c.Route == nil:
		p.rosters = [][]int{slices.Insert(peersOf(rank, p.channels[0]), rank, rank)}
	default:
		if p.rosters = [][]int{peersOf(rank, slices.Concat(p.channels...))}; len(p.rosters[0]) > kernels.MaxMembers {
			p.rosters = nil
			for _, needs := range p.channels {
				p.rosters = append(p.rosters, peersOf(rank, needs))
			}
		}
	}
	return p
}

// peersOf lists the other ranks that some needs name, in order.
func peersOf(rank int, needs []conn.Need) (peers []int) {
	for _, need := range needs {
		if need.Peer != rank {
			peers = append(peers, need.Peer)
		}
	}
	slices.Sort(peers)
	return slices.Compact(peers)
}

// programArea is the room that is left for programs: as the host and as kernels see it in pinned memory, and on the device.
type programArea struct {
	host           []byte
	pinned, device driver.Ptr
}

// place follows the connecting of the program's peers, which gives them columns.
func (e *Engine) place(p *program) (err error) {
	var code []byte
	if p.route != nil {
		if code, err = encode(p.route, p.rosters); err != nil {
			return err
		}
	}
	p.records = len(code) / kernels.RecordBytes
	for _, roster := range p.rosters {
		p.members = max(p.members, len(roster))
	}
	for _, roster := range p.rosters {
		columns := slices.Repeat([]driver.Ptr{e.table.Column(conn.Collectives, e.rank)}, p.members)
		for place, peer := range roster {
			columns[place] = e.table.Column(conn.Collectives, peer)
		}
		code = append(code, memory.Bytes(columns)...)
	}
	area, bytes := &e.programs, call.RoundUp(max(1, len(code)), kernels.RecordBytes)
	if bytes > len(area.host) {
		pinned, err := e.heap.Alloc(mem.Pinned, max(bytes, programBytes))
		if err != nil {
			return err
		}
		device, err := e.heap.Alloc(mem.Scratch, pinned.Bytes)
		if err != nil {
			return err
		}
		*area = programArea{pinned.Host[:pinned.Bytes], pinned.Address, device.Address}
	}
	copy(area.host, code)
	p.address, p.pinned, p.bytes = area.device, area.pinned, bytes
	*area = programArea{area.host[bytes:], area.pinned + uintptr(bytes), area.device + uintptr(bytes)}
	return nil
}

// install makes sure that the program is on the device for later work on the stream, and gives a kernel its roster.
func (e *Engine) install(p *program, comm *kernels.Comm, o *order) error {
	if p.route == nil && p.rosters == nil {
		return nil
	}
	if p.bytes == 0 {
		if err := e.place(p); err != nil {
			return err
		}
	}
	if !p.installed && (o.capture == 0 || o.capture != p.capture) {
		if err := e.device.Copy(p.address, p.pinned, p.bytes, o.stream); err != nil {
			return err
		}
		p.installed, p.capture = o.capture == 0, o.capture
	}
	if p.rosters != nil {
		comm.Roster, comm.Members = p.address+uintptr(p.records*kernels.RecordBytes), uint32(p.members)
		comm.Rank, comm.Size = uint32(e.rank), uint32(e.sizes.Ranks)
	}
	return nil
}
