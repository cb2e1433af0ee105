// Package adaptertest checks that a network keeps the contract of package adapter.
package adaptertest

import (
	"bytes"
	"runtime"
	"runtime/debug"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/shoal/shoal/internal/net/adapter"
)

// Subject is a network under test.
type Subject struct {
	// Open is called twice for each test, on a locked thread, for the two ends. The suite closes what it returns.
	Open func(t *testing.T) adapter.Network
	// From and To are the adapters of the two ends.
	From, To int
}

// Run moves about 10 MB. One goroutine drives both ends, so a method that waits for its peer hangs it.
func Run(t *testing.T, subject Subject) {
	for _, test := range []struct {
		name string
		run  func(*rig)
	}{
		{"Adapters", testAdapters},
		{"UnusedListener", testUnusedListener},
		{"Lengths", testLengths},
		{"Order", testOrder},
		{"SendBeforeReceive", testSendBeforeReceive},
		{"Regions", testRegions},
		{"Connections", testConnections},
		{"Flush", testFlush},
		{"LongMessage", testLongMessage},
		{"CloseAbandons", testCloseAbandons},
		{"Wake", testWake},
		{"MovingAllocatesNothing", testMovingAllocatesNothing},
	} {
		t.Run(test.name, func(t *testing.T) {
			runtime.LockOSThread()
			t.Cleanup(runtime.UnlockOSThread)
			test.run(newRig(t, subject))
		})
	}
}

func testAdapters(r *rig) {
	network := r.from.network
	if network.Name() == "" {
		r.Error("the network has no name")
	}
	for _, a := range network.Adapters() {
		if a.Name == "" || a.GBps < 0 || a.Latency < 0 {
			r.Errorf("an adapter is described as %+v", a)
		}
	}
	for _, index := range []int{-1, len(network.Adapters())} {
		_, _, listenErr := network.Listen(index)
		_, connectErr := network.Connect(index, new(adapter.Handle))
		if listenErr == nil || connectErr == nil {
			r.Errorf("adapter %d does not exist, yet Listen gives %v and Connect %v", index, listenErr, connectErr)
		}
	}
}

func testUnusedListener(r *rig) {
	listener, _, err := r.to.network.Listen(r.to.adapter)
	r.must(err)
	for range 10 {
		if receiver, err := listener.Accept(); receiver != nil || err != nil {
			r.Fatalf("nobody has connected, yet Accept gives %v, %v", receiver, err)
		}
	}
	r.must(listener.Close())
}

func testLengths(r *rig) {
	const room = 1<<20 + 64
	c := r.connect(r.from, r.to, room)
	for i, length := range []int{0, 1, 7, 64, 0, 4095, 4096, 8193, 128 << 10, 1<<20 + 3, 0} {
		offset := i % 4 * 3
		fill(c.source.bytes, i)
		clear(c.target.bytes)
		// Every other receive is longer than its message.
		r.move(c, offset, length, length+i%2*32)
		want := make([]byte, room)
		copy(want[offset:], c.source.bytes[offset:offset+length])
		if !bytes.Equal(c.target.bytes, want) {
			r.Fatalf("a message of %d bytes at offset %d is wrong, or has changed its surroundings", length, offset)
		}
	}
}

// testOrder fills the connection many times, so that its queues wrap.
func testOrder(r *rig) {
	const slot, rounds = 2048, 20
	c := r.connect(r.from, r.to, slot*adapter.MaxRequests)
	for round := range rounds {
		fill(c.source.bytes, round)
		length := func(i int) int { return (round*adapter.MaxRequests + i) * 37 % (slot + 1) }
		var sends, receives [adapter.MaxRequests]adapter.Request
		for i := range receives {
			receives[i] = r.receive(c, i*slot, slot)
		}
		for i := range sends {
			sends[i] = r.send(c, i*slot, length(i))
		}
		for i := range sends {
			r.complete(c, sends[i], receives[i], length(i))
			r.expectSame(c, i*slot, length(i))
		}
	}
}

func testSendBeforeReceive(r *rig) {
	const length = 1000
	c := r.connect(r.from, r.to, length)
	var send adapter.Request
	for try := 0; try < 10 && send == 0; try++ {
		var err error
		send, err = c.sender.Send(c.source.region, c.source.at(0), length)
		r.must(err)
	}
	receive := r.receive(c, 0, length)
	if send == 0 {
		send = r.send(c, 0, length)
	}
	r.complete(c, send, receive, length)
	r.expectSame(c, 0, length)
}

func testRegions(r *rig) {
	const length = 5000
	first := r.connect(r.from, r.to, length)
	second := *first
	second.source, second.target = r.register(first.sender, length), r.register(first.receiver, length)
	for i, c := range []*connection{&second, first, &second, first, &second} {
		if i == 3 { // ending a region, and making another, leaves the rest alone
			r.must(first.sender.Deregister(second.source.region))
			r.must(first.receiver.Deregister(second.target.region))
			second.source, second.target = r.register(first.sender, length), r.register(first.receiver, length)
		}
		fill(c.source.bytes, i+1)
		r.move(c, 0, length, length)
		r.expectSame(c, 0, length)
	}
}

// testConnections has messages under way on several at once, and completes them in another order.
func testConnections(r *rig) {
	const length = 3000
	all := []*connection{r.connect(r.from, r.to, length), r.connect(r.to, r.from, length), r.connect(r.from, r.to, length)}
	var sends, receives []adapter.Request
	for i, c := range all {
		fill(c.source.bytes, i+1)
		receives = append(receives, r.receive(c, 0, length))
		sends = append(sends, r.send(c, 0, length-i))
	}
	for i, c := range slices.Backward(all) {
		r.complete(c, sends[i], receives[i], length-i)
		r.expectSame(c, 0, length-i)
	}
}

// testFlush has a later receive waiting, which must not hold the flush up.
func testFlush(r *rig) {
	const length = 4096
	c := r.connect(r.from, r.to, 2*length)
	for range 2 * adapter.MaxRequests {
		first, second := r.receive(c, 0, length), r.receive(c, length, length)
		r.complete(c, r.send(c, 0, length), first, length)
		flush, err := c.receiver.Flush(c.target.region, c.target.at(0), length)
		r.must(err)
		r.eventually("the flush is complete", func() bool { return r.test(c.receiver, &flush, anyLength) })
		r.complete(c, r.send(c, length, length), second, length)
	}
	r.expectSame(c, 0, 2*length)
}

// testLongMessage accepts an error at either end, or a message that is cut short, as NCCL's own networks differ.
func testLongMessage(r *rig) {
	const length, room = 4096, 100
	c := r.connect(r.from, r.to, length)
	r.broken = true
	receive := r.receive(c, 0, room)
	var send adapter.Request
	sent := false
	r.eventually("the message is refused", func() bool {
		var sendErr error
		if send == 0 {
			send, sendErr = c.sender.Send(c.source.region, c.source.at(0), length)
		} else if !sent {
			sent, _, sendErr = c.sender.Test(send)
		}
		received, _, err := c.receiver.Test(receive)
		return sendErr != nil || err != nil || received
	})
	if !isZero(c.target.bytes[room:]) {
		r.Error("a message ran past the end of its receive")
	}
}

func testCloseAbandons(r *rig) {
	const length = 4096
	c := r.connect(r.from, r.to, length)
	r.move(c, 0, length, length)
	r.receive(c, 0, length)
	r.must(c.closeReceiver())
	clear(c.target.bytes)

	r.broken = true
	var send adapter.Request
	for try, over := 0, false; try < 100 && !over; try++ {
		var err error
		if send == 0 {
			send, err = c.sender.Send(c.source.region, c.source.at(0), length)
		} else {
			over, _, err = c.sender.Test(send)
		}
		over = over || err != nil
		pause()
	}
	if !isZero(c.target.bytes) {
		r.Error("a receive's memory was written after Close")
	}
}

func testWake(r *rig) {
	sleeper, sleeps := r.to.network.(adapter.Sleeper)
	if !sleeps {
		r.Skip("the network cannot wake a sleeper")
	}
	const length = 100
	c := r.connect(r.from, r.to, length)
	var woken atomic.Bool
	for range 3 {
		receive := r.receive(c, 0, length)
		woken.Store(false)
		r.must(sleeper.Arm(func() { woken.Store(true) }))
		if r.test(c.receiver, &receive, length) {
			r.Fatal("a receive is complete before its send")
		}
		send := r.send(c, 0, length)
		r.eventually("the sleeper is woken", func() bool {
			r.test(c.sender, &send, length)
			return woken.Load()
		})
		r.complete(c, send, receive, length)
	}
}

func testMovingAllocatesNothing(r *rig) {
	if build, _ := debug.ReadBuildInfo(); slices.Contains(build.Settings, debug.BuildSetting{Key: "-race", Value: "true"}) {
		r.Skip("the race detector makes sync.Pool drop items")
	}
	const length = 256
	c := r.connect(r.from, r.to, length)
	if allocations := testing.AllocsPerRun(100, func() { r.move(c, 0, length, length) }); allocations != 0 {
		r.Errorf("%v allocations for each message", allocations)
	}
}
