package host

import (
	"unsafe"

	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/reduce"
	"github.com/shoal/shoal/internal/transport"
	"github.com/shoal/shoal/internal/transport/shm"
)

// ScratchSliceBytes bounds the slices of plans that use scratch, and so the scratch.
const ScratchSliceBytes = 2 << 10

// shortSliceBytes is for chunks that would not pipeline in the network's longest frames. Shared memory
// and GPUs have shorter slices still.
const shortSliceBytes = 127 << 10

// planRun interprets a program. Worker w runs channels w, w+Workers, ... one after another.
type planRun struct {
	program    *program
	partBytes  int
	chunkBytes int
	sliceBytes int
	sliceCount int
	// mutual says that both ends of each link send, so that messages may travel in spare slots.
	mutual  bool
	cursors [Workers]cursor
}

type cursor struct{ channel, pass, move int }

// mover is the working space of the move that is being made.
type mover struct {
	sources, targets []unsafe.Pointer
	scaled           []byte
}

func (r *planRun) start(t *Task) runner {
	e := t.engine
	r.program = e.compile(t.Route)
	t.kernel = reduce.KernelFor(t.Type, t.Op)
	r.partBytes = t.PartBytes()
	r.mutual = e.direct != nil && t.Protocol == plan.Simple && t.Form == 0 && t.Epilogue == 0 &&
		(t.Algorithm == plan.DDAFlat && !t.Collective.Rooted() || t.Algorithm == plan.DDATree && t.Collective == plan.Reduce)
	if t.Layout != nil {
		r.partBytes = t.Layout.Longest() * t.Type.Size()
	}
	r.chunkBytes = t.Route.ChunkBytes(r.partBytes)
	r.sliceBytes = e.SliceBytes[t.Protocol]
	// The shape's length, unlike that of an all-to-all's own parts, is the same on every rank.
	if r.sliceBytes > shortSliceBytes && t.Route.ChunkBytes(t.PartBytes()) < 2*r.sliceBytes {
		r.sliceBytes = shortSliceBytes
	}
	if t.Route.Program.Bundle > 1 {
		r.sliceBytes = t.Route.Program.SliceBytes(e.SliceBytes[t.Protocol])
	}
	if t.Route.Program.Scratch > 0 {
		r.sliceBytes = min(r.sliceBytes, ScratchSliceBytes)
	}
	if t.Route.Compressed {
		r.sliceBytes -= r.sliceBytes % call.CompressedAlignment
	}
	// Even a call with no data exchanges one round of messages, which compares its signature.
	r.sliceCount = 1
	if r.chunkBytes > r.sliceBytes {
		r.sliceCount = call.CeilDiv(r.chunkBytes, r.sliceBytes)
	}
	for worker := range r.cursors {
		r.cursors[worker] = cursor{channel: worker}
	}
	return r
}

func (r *planRun) advance(t *Task) bool {
	done := true
	for worker := range min(Workers, len(r.program.channels)) {
		done = r.work(t, worker) && done
	}
	return done
}

func (r *planRun) work(t *Task, worker int) bool {
	c := &r.cursors[worker]
	passes := 0
	for ; c.channel < len(r.program.channels); c.channel, c.pass = c.channel+Workers, 0 {
		channel := &r.program.channels[c.channel]
		for ; c.pass < r.sliceCount+channel.maxLag; c.pass, c.move = c.pass+1, 0 {
			if passes++; passes > burst {
				t.advanced()
				return false
			}
			for ; c.move < len(channel.moves); c.move++ {
				m := &channel.moves[c.move]
				if slice := c.pass - m.lag; slice >= 0 && slice < r.sliceCount && !r.try(t, worker, m, slice) {
					return false
				}
			}
		}
	}
	t.obstacles[worker].present = false
	return true
}

// locate returns where a slice of a chunk lies in its buffer, and the length of the chunk's part.
func (r *planRun) locate(t *Task, o *operand, slice int) (offset, bytes, partBytes int) {
	start, partBytes, chunkBytes := o.part*r.partBytes, r.partBytes, r.chunkBytes
	if t.Layout != nil {
		part, size := t.Layout.Parts[o.place][o.part], t.Type.Size()
		start, partBytes = part.Offset*size, part.Count*size
		chunkBytes = t.Route.ChunkBytes(partBytes)
	}
	within := o.chunk*chunkBytes + slice*r.sliceBytes
	bytes = min(r.sliceBytes, chunkBytes-slice*r.sliceBytes, partBytes-within)
	return start + within, max(bytes, 0), partBytes
}

func (r *planRun) address(t *Task, worker int, o *operand, slice, bytes int) unsafe.Pointer {
	if o.place == plan.Scratch {
		return unsafe.Pointer(&r.program.scratch[(worker*t.Route.Program.Scratch+o.chunk)*ScratchSliceBytes])
	}
	offset, _, _ := r.locate(t, o, slice)
	switch o.place {
	case plan.Input:
		return at(&t.Src, offset, bytes)
	case plan.Residual:
		return at(&t.Addend, offset, bytes)
	}
	return at(&t.Dst, offset, bytes)
}

// try makes one move on one slice if all its links are ready.
func (r *planRun) try(t *Task, worker int, m *move, slice int) bool {
	_, bytes, partBytes := r.locate(t, &m.extent, slice)
	if bytes == 0 && slice > 0 {
		return true
	}
	t.message = transport.Message{Signature: t.signature + uint64(partBytes), Protocol: t.Protocol, OneWay: t.Collective.Rooted(), Mutual: r.mutual}
	mover := &t.engine.mover
	mover.sources, mover.targets = mover.sources[:0], mover.targets[:0]
	for i := range m.from {
		var data unsafe.Pointer
		o := &m.from[i]
		switch {
		case o.link == nil:
			data = r.address(t, worker, o, slice, bytes)
		case m.direct != nil && i == m.lands && bytes >= directBytes && (!m.reduces || t.outOfPlace()):
			data = t.receiveInto(worker, o.peer, m.direct, t.messageOf(o, bytes), r.address(t, worker, m.landing, slice, bytes))
		default:
			data = t.receive(worker, o.peer, o.link, t.messageOf(o, bytes))
		}
		if data == nil && o.link != nil {
			return false
		}
		mover.sources = append(mover.sources, unsafe.Add(data, o.seat.Offset(bytes)))
	}
	for i := range m.to {
		var room unsafe.Pointer
		o := &m.to[i]
		if o.link == nil {
			room = r.address(t, worker, o, slice, bytes)
		} else if room = t.reserve(worker, o.peer, o.link, t.messageOf(o, bytes)); room == nil {
			return false
		}
		mover.targets = append(mover.targets, unsafe.Add(room, o.seat.Offset(bytes)))
	}

	if t.Form&call.PreMultiplied != 0 {
		mover.scaleInputs(t, m, bytes)
	}
	switch {
	case m.coded:
		mover.code(t, m, bytes)
	case m.reduces:
		mover.reduce(t, m, bytes)
	default:
		mover.copy(t, m, bytes)
	}
	for i := range m.from {
		if o := &m.from[i]; o.link != nil && o.seat.Last() {
			o.link.Release()
		}
	}
	t.advanced()
	return true
}

// messageOf describes the message that carries a wire's slice.
func (t *Task) messageOf(o *operand, bytes int) *transport.Message {
	if t.message.Bytes = o.seat.MessageBytes(bytes); o.packed {
		t.message.Bytes = t.Format().WireBytes(bytes / t.Type.Size())
	}
	return &t.message
}

// forward sends a slice on a wire. A bundle is built in the link's slot, at room, and leaves with its last slice.
func (t *Task) forward(o *operand, data, room unsafe.Pointer, bytes int) {
	if o.bundled() {
		if data != room {
			reduce.Copy(room, data, bytes)
		}
		data = unsafe.Add(room, -o.seat.Offset(bytes))
	}
	if o.seat.Last() {
		t.send(o.peer, o.link, t.messageOf(o, bytes), data)
	}
}

// outOfPlace reports whether writing the destination early leaves the source and the residual as they are.
func (t *Task) outOfPlace() bool {
	src, dst := uintptr(t.Src.Host), uintptr(t.Dst.Host)
	return (src+uintptr(t.Src.Bytes) <= dst || dst+uintptr(t.Dst.Bytes) <= src) && t.Addend.Host != t.Dst.Host
}

// scaleInputs relies on a move reading at most one chunk of the input: each is one contribution.
func (v *mover) scaleInputs(t *Task, m *move, bytes int) {
	for i := range m.from {
		if m.from[i].place != plan.Input {
			continue
		}
		if v.scaled == nil {
			v.scaled = make([]byte, t.engine.SliceBytes[plan.Simple])
		}
		scaled := unsafe.Pointer(unsafe.SliceData(v.scaled))
		reduce.Scale(t.Type, scaled, v.sources[i], unsafe.Pointer(&t.Scalar), bytes)
		v.sources[i] = scaled
	}
}

func (v *mover) reduce(t *Task, m *move, bytes int) {
	targets := v.targets[:m.written]
	if t.plan.mutual {
		for i := range m.from {
			if link, ok := m.from[i].link.(*shm.Link); ok {
				fetch(link, v.sources[i], bytes)
				v.targets = claim(link, v.sources[i], bytes, v.targets)
			}
		}
		targets = v.targets
	}
	t.kernel.Run(targets, v.sources, bytes, m.divisor(t))
	for i := range m.to {
		if o := &m.to[i]; o.link != nil {
			t.forward(o, v.targets[min(i, m.written-1)], v.targets[i], bytes)
		}
	}
}

func (v *mover) copy(t *Task, m *move, bytes int) {
	data := v.sources[0]
	for i := range m.to {
		if o := &m.to[i]; o.link != nil {
			t.forward(o, data, v.targets[i], bytes)
		} else if v.targets[i] != data {
			t.deliverFrom(m.from[0].link, v.targets[i], data, bytes)
		}
	}
}
