package shm

import (
	"bytes"
	"encoding/binary"
	"errors"
	"testing"
	"unsafe"

	"github.com/shoal/shoal/internal/memory"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/transport"
)

func linkedPair(t *testing.T) (sender, receiver *Link) {
	geometry := NewOneHostGeometry(2, 1, 1<<20)
	segment, err := memory.MapPrivate(geometry.Bytes())
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = memory.Unmap(segment) })
	return New(geometry, segment, 0).Link(1, 0).(*Link), New(geometry, segment, 1).Link(0, 0).(*Link)
}

func post(t *testing.T, l *Link, m *transport.Message, data []byte) {
	t.Helper()
	if l.Reserve(m) == nil {
		t.Fatal("the queue is full")
	}
	l.Send(m, unsafe.Pointer(&data[0]))
}

func view(p unsafe.Pointer, length int) []byte { return unsafe.Slice((*byte)(p), length) }

func TestEachProtocolHasItsOwnWire(t *testing.T) {
	data := bytes.Repeat([]byte("0123456789abcdef"), 7)
	var ll, ll128 []byte
	for rest := data; len(rest) > 0; rest = rest[4:] {
		ll = binary.LittleEndian.AppendUint32(append(ll, rest[:4]...), 1<<31)
	}
	for rest := data; len(rest) > 0; rest = rest[56:] {
		ll128 = binary.LittleEndian.AppendUint64(append(ll128, rest[:56]...), 1<<63)
	}
	for protocol, want := range map[plan.Protocol][]byte{plan.Simple: data, plan.LL: ll, plan.LL128: ll128} {
		sender, receiver := linkedPair(t)
		m := &transport.Message{Signature: 5, Bytes: len(data), Protocol: protocol}
		post(t, sender, m, data)
		slots := map[plan.Protocol]unsafe.Pointer{plan.Simple: sender.transport.apart[0].at(&sender.out, 0), plan.LL: sender.out.ll, plan.LL128: sender.out.ll128}
		wire := view(slots[protocol], len(want))
		if !bytes.Equal(wire, want) {
			t.Errorf("%v wrote %q, want %q", protocol, wire, want)
		}

		// Under the flagged protocols a header alone proves nothing: the last flag must be there too.
		flag := wire[len(wire)-8:]
		saved := bytes.Clone(flag)
		clear(flag)
		if got, _ := receiver.Receive(m); (got == nil) != (protocol != plan.Simple) {
			t.Errorf("%v: without its last 8 bytes, Receive gave %v", protocol, got)
		}
		copy(flag, saved)
		if got, err := receiver.Receive(m); err != nil || got == nil || !bytes.Equal(view(got, len(data)), data) {
			t.Errorf("%v did not deliver the message: %v", protocol, err)
		}
	}
}

func TestQueueHoldsDepthMessages(t *testing.T) {
	sender, receiver := linkedPair(t)
	m := &transport.Message{Bytes: 1, Protocol: plan.Simple}
	for i := range plan.Depth {
		post(t, sender, m, []byte{byte(i)})
	}
	for i := range 3 * plan.Depth {
		if sender.Reserve(m) != nil {
			t.Fatalf("message %d would overwrite one that is unread", plan.Depth+i)
		}
		if got, _ := receiver.Receive(m); got == nil || *(*byte)(got) != byte(i) {
			t.Fatalf("message %d is missing or out of order", i)
		}
		receiver.Release()
		post(t, sender, m, []byte{byte(plan.Depth + i)})
	}
}

func TestSmallOneWayMessagesQueueDeeperBesideLargeOnes(t *testing.T) {
	sender, receiver := linkedPair(t)
	lengths := []int{1, inlineBytes + 1, sender.transport.smallBytes}
	message := func(i int) (*transport.Message, []byte) {
		length := lengths[i%len(lengths)]
		if i < plan.Depth {
			length = sender.transport.geometry.slotBytes
		}
		return &transport.Message{Bytes: length, Protocol: plan.Simple, OneWay: true}, bytes.Repeat([]byte{byte(i)}, length)
	}
	for i := range maxBacklog {
		m, data := message(i)
		post(t, sender, m, data)
	}
	for i := range 3 * maxBacklog {
		next, nextData := message(i + maxBacklog)
		if sender.Reserve(next) != nil {
			t.Fatalf("message %d would overwrite one that is unread", i+maxBacklog)
		}
		m, data := message(i)
		if got, _ := receiver.Receive(m); got == nil || !bytes.Equal(view(got, m.Bytes), data) {
			t.Fatalf("message %d is missing or damaged", i)
		}
		receiver.Release()
		if large, _ := message(0); sender.Reserve(large) != nil {
			t.Fatal("a large message may be sent behind more than plan.Depth others")
		}
		post(t, sender, next, nextData)
	}
}

func TestAnotherCallsMessageIsRefusedWhateverItsProtocol(t *testing.T) {
	sender, receiver := linkedPair(t)
	post(t, sender, &transport.Message{Signature: 1, Bytes: 4, Protocol: plan.LL}, []byte("data"))
	got, err := receiver.Receive(&transport.Message{Signature: 2, Bytes: 4, Protocol: plan.Simple})
	if refusal, ok := errors.AsType[*transport.SignatureError](err); got != nil || !ok || refusal.Got != 1 || refusal.Want != 2 {
		t.Errorf("got %v, %v", got, err)
	}
}
