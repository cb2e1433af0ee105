package shm

import (
	"bytes"
	"math/rand/v2"
	"testing"
	"unsafe"

	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/transport"
)

func TestAnAnswerTravelsInTheSlotOfTheLastMessage(t *testing.T) {
	a, b := linkedPair(t)
	m := &transport.Message{Bytes: 100, Protocol: plan.Simple, Mutual: true}
	post(t, a, m, make([]byte, m.Bytes))
	got, _ := b.Receive(m)
	if b.Release(); got == nil || b.Reserve(m) != got {
		t.Errorf("received at %p, and would answer at %p", got, b.Reserve(m))
	}
}

// Spares pile up on one side and run out on the other, while messages are in flight both ways.
func TestSparesNeverHoldTwoMessages(t *testing.T) {
	var links [2]*Link
	links[0], links[1] = linkedPair(t)
	var sent, received [2]int
	rng := rand.New(rand.NewPCG(1, 2))
	content := func(from, number int) []byte { return bytes.Repeat([]byte{byte(2*number + from)}, 1+number%5*20) }
	for range 5000 {
		side := rng.IntN(2)
		if l := links[side]; rng.IntN(2) == 0 {
			data := content(side, sent[side])
			if m := (&transport.Message{Bytes: len(data), Protocol: plan.Simple, Mutual: sent[side]%7 > 0}); l.Reserve(m) != nil {
				l.Send(m, unsafe.Pointer(&data[0]))
				sent[side]++
			}
		} else {
			want := content(1-side, received[side])
			if got, _ := l.Receive(&transport.Message{Bytes: len(want), Protocol: plan.Simple}); got != nil {
				if !bytes.Equal(view(got, len(want)), want) {
					t.Fatalf("message %d to side %d is %v", received[side], side, view(got, len(want)))
				}
				l.Release()
				received[side]++
			}
		}
	}
	if min(received[0], received[1]) < 500 {
		t.Errorf("only %v messages arrived", received)
	}
}
