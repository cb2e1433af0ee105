package host

import (
	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/transport"
)

// transferRun is a send or a receive.
type transferRun struct {
	link   transport.Link // nil when the peer is this rank
	offset int
	// started is false until the first message, which even an empty transfer has.
	started bool
}

func (r *transferRun) start(t *Task) runner {
	*r = transferRun{}
	if peer := int(t.Root); peer != t.engine.Rank {
		r.link = t.engine.Transport.Link(peer, transferChannel)
	}
	t.signature = call.TransferSignature(t.Type, t.PartBytes())
	return r
}

func (r *transferRun) advance(t *Task) bool {
	if r.link == nil {
		return r.meetSelf(t)
	}
	total, peer, m := t.PartBytes(), int(t.Root), &t.message
	for range burst {
		if r.started && r.offset == total {
			return true
		}
		bytes := min(total-r.offset, t.engine.SliceBytes[plan.Simple])
		*m = transport.Message{Signature: t.signature, Bytes: bytes, Protocol: plan.Simple}
		switch {
		case t.Collective == plan.Send && t.reserve(0, peer, r.link, m) != nil:
			t.send(peer, r.link, m, at(&t.Src, r.offset, bytes))
		case t.Collective == plan.Recv && r.receive(t, peer, m):
			r.link.Release()
		default:
			return false
		}
		r.offset, r.started = r.offset+bytes, true
		t.advanced()
	}
	return false
}

func (r *transferRun) receive(t *Task, peer int, m *transport.Message) bool {
	dst := at(&t.Dst, r.offset, m.Bytes)
	if m.Bytes >= directBytes && !t.engine.OneHost {
		if direct, ok := r.link.(transport.DirectLink); ok {
			return t.receiveInto(0, peer, direct, m, dst) != nil
		}
	}
	data := t.receive(0, peer, r.link, m)
	if data != nil {
		t.deliver(dst, data, m.Bytes)
	}
	return data != nil
}

// meetSelf pairs a rank's receive from itself with its send. The receive does the copy.
func (r *transferRun) meetSelf(t *Task) bool {
	if r.started {
		return true
	}
	e := t.engine
	t.obstacles[0].present, t.obstacles[0].peer = true, e.Rank
	if t.Collective == plan.Send {
		return false
	}
	send := e.transferQueue(plan.Send, e.Rank).head
	if send == nil || send.transfer.started {
		return false
	}
	if send.signature != t.signature {
		t.obstacles[0].rejected = &transport.SignatureError{Got: send.signature, Want: t.signature}
		return false
	}
	copy(bytesOf(&t.Dst), bytesOf(&send.Src))
	send.transfer.started = true
	return true
}
