package net

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"math/rand/v2"
	"os"
	"runtime"
	"strings"
	"sync"
	"testing"
	"time"
	"unsafe"

	"go.uber.org/goleak"

	"github.com/shoal/shoal/internal/bootstrap"
	"github.com/shoal/shoal/internal/config"
	"github.com/shoal/shoal/internal/memory"
	"github.com/shoal/shoal/internal/net/backend"
	"github.com/shoal/shoal/internal/net/plugin/plugintest"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/transport"
)

func TestMain(m *testing.M) {
	_ = os.Setenv("UCX_NET_DEVICES", "lo")
	goleak.VerifyTestMain(m)
}

const maxBytes = 256 << 10

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// pair is two ranks on loopback.
type pair struct {
	groups     []*bootstrap.Group
	config     *config.Config
	ends       [2]*Transport
	failures   chan error
	proxied    bool
	frameBytes int
}

// eachCarrier gives the test a new pair for each way to carry frames.
func eachCarrier(t *testing.T, test func(t *testing.T, p *pair)) {
	for _, name := range []string{"tcp", "unix", "ucx", "plugin"} {
		t.Run(name, func(t *testing.T) { test(t, newPair(t, name)) })
	}
}

func newPair(t *testing.T, carrier string) *pair {
	p := &pair{config: config.Default(), failures: make(chan error, 8), frameBytes: maxBytes}
	p.config.IBDisable = true
	p.config.SocketIfname, p.config.Timeout, p.config.SHMDisable = "=lo", 20*time.Second, carrier != "unix"
	if carrier == config.UCX {
		p.config.Net, p.config.UCX = config.UCX, cmp.Or(os.Getenv("SHOAL_UCX"), p.config.UCX)
		p.config.UCXTransports = "tcp"
	}
	if carrier == config.Plugin {
		p.config.NetPlugins = []string{plugintest.Build(t, 12).Path}
	}
	var err error
	p.groups, err = bootstrap.Local(t.Context(), p.config, 2)
	must(t, err)
	if p.ends = p.open(t, 0); p.ends[0].Plugin() != (carrier == config.Plugin) {
		t.Fatalf("the network is %v", p.ends[0])
	}
	return p
}

func (p *pair) open(t *testing.T, tag uint16) (ends [2]*Transport) {
	var errs [2]error
	var opening sync.WaitGroup
	for rank, group := range p.groups {
		opening.Go(func() {
			options := Options{Tag: tag, Channels: 2, MaxBytes: p.frameBytes, Proxied: p.proxied, Failed: func(err error) { p.failures <- err }}
			ends[rank], errs[rank] = Open(t.Context(), group, p.config, options)
		})
	}
	opening.Wait()
	if errs[0] != nil && strings.Contains(errs[0].Error(), "cannot load UCX") {
		must(t, errors.Join(p.groups[0].Close(nil), p.groups[1].Close(nil)))
		t.Skip(errs[0])
	}
	must(t, errors.Join(errs[:]...))
	t.Cleanup(func() {
		must(t, errors.Join(p.groups[0].Close(nil), p.groups[1].Close(nil), ends[0].Close(), ends[1].Close()))
	})
	return ends
}

func (p *pair) leave(rank int) error {
	return errors.Join(p.ends[rank].Drain(context.Background()), p.groups[rank].Close(nil), p.ends[rank].Close())
}

// await sleeps for so long between polls that a lost wake-up fails the test.
func await(t *testing.T, end *Transport, ready func() bool) {
	const waitLimit = 10 * time.Second
	for start := time.Now(); !ready(); {
		if end.PrepareSleep(); ready() {
			return
		}
		if end.Sleep(waitLimit); time.Since(start) >= waitLimit {
			t.Error("a link did not become ready, or did not say so")
			return
		}
	}
}

func contents(number int) []byte {
	rng := rand.NewChaCha8([32]byte{byte(number), byte(number >> 8)})
	data := make([]byte, 1+maxBytes)
	data = data[:[]int{0, 8, 3000, maxBytes, maxBytes, int(rng.Uint64() % maxBytes)}[number%6]]
	_, _ = rng.Read(data)
	return data
}

func send(t *testing.T, end *Transport, link transport.Link, number int) {
	data := contents(number)
	m := &transport.Message{Signature: uint64(number), Bytes: len(data)}
	await(t, end, func() bool { return link.Reserve(m) != nil })
	from := unsafe.Pointer(unsafe.SliceData(data))
	if number%4 == 0 {
		from = link.Reserve(m)
		copy(unsafe.Slice((*byte)(from), len(data)), data)
	}
	link.Send(m, from)
	clear(data)
}

func expect(t *testing.T, end *Transport, link transport.Link, number int) {
	want := contents(number)
	var got []byte
	await(t, end, func() bool {
		data, _ := link.Receive(&transport.Message{Signature: uint64(number), Bytes: len(want)})
		if data != nil {
			got = unsafe.Slice((*byte)(data), len(want))
		}
		return data != nil
	})
	if !bytes.Equal(got, want) {
		t.Fatalf("frame %d arrived changed", number)
	}
	link.Release()
}

// The sender outruns the receiver, and then makes no further call.
func TestFramesFlowWithoutTheSender(t *testing.T) {
	eachCarrier(t, func(t *testing.T, p *pair) {
		const frames = 200
		for from := range 2 {
			var sending sync.WaitGroup
			sending.Go(func() {
				for number := range frames {
					send(t, p.ends[from], p.ends[from].Link(1-from, from), number)
				}
			})
			for number := range frames {
				if number%50 == 0 {
					time.Sleep(20 * time.Millisecond)
				}
				expect(t, p.ends[1-from], p.ends[1-from].Link(from, from), number)
			}
			sending.Wait()
		}
	})
}

func TestLinksHoldDepthAndTagsKeepApart(t *testing.T) {
	eachCarrier(t, func(t *testing.T, p *pair) {
		instances := [][2]*Transport{p.ends, p.open(t, 1)}
		for _, step := range []func(*testing.T, *Transport, transport.Link, int){send, expect} {
			for i, ends := range instances {
				for rank, end := range ends {
					for number := range plan.Depth {
						step(t, end, end.Link(1-rank, 0), 3+6*number+60*i)
					}
				}
			}
		}
	})
}

func TestOtherCallsStayInTheQueue(t *testing.T) {
	eachCarrier(t, func(t *testing.T, p *pair) {
		send(t, p.ends[0], p.ends[0].Link(1, 0), 1)
		link := p.ends[1].Link(0, 0)
		for _, m := range []*transport.Message{{Signature: 2, Bytes: 8}, {Signature: 1, Bytes: 16}} {
			await(t, p.ends[1], func() bool {
				_, err := link.Receive(m)
				rejected, ok := errors.AsType[*transport.SignatureError](err)
				return ok && rejected.Got != rejected.Want
			})
		}
		expect(t, p.ends[1], link, 1)
	})
}

func TestFramesOutliveTheSender(t *testing.T) {
	for from := range 2 {
		eachCarrier(t, func(t *testing.T, p *pair) {
			send(t, p.ends[from], p.ends[from].Link(1-from, 0), 1)
			must(t, p.leave(from))
			expect(t, p.ends[1-from], p.ends[1-from].Link(from, 0), 1)
		})
	}
}

func TestDrainWaitsForALateReceiver(t *testing.T) {
	for from := range 2 {
		eachCarrier(t, func(t *testing.T, p *pair) {
			for number := range plan.Depth {
				send(t, p.ends[from], p.ends[from].Link(1-from, 0), 3+6*number)
			}
			left := make(chan error)
			go func() { left <- p.leave(from) }()
			time.Sleep(50 * time.Millisecond)
			for number := range plan.Depth {
				expect(t, p.ends[1-from], p.ends[1-from].Link(from, 0), 3+6*number)
			}
			must(t, <-left)
		})
	}
}

// A plugin may complete a send only while the receiver calls it, and the pause lets the receiver's pump fall asleep.
func TestDrainWakesAReceiverThatRests(t *testing.T) {
	p := newPair(t, config.Plugin)
	p.frameBytes = 8 << 20 // so that the plugin's sockets cannot hold all
	p.ends = p.open(t, 1)
	out, in := p.ends[0].Link(1, 0), p.ends[1].Link(0, 0)
	send(t, p.ends[0], out, 1)
	expect(t, p.ends[1], in, 1)
	time.Sleep(time.Second)
	m := &transport.Message{Bytes: p.frameBytes}
	for range plan.Depth {
		await(t, p.ends[0], func() bool { return out.Reserve(m) != nil })
		out.Send(m, out.Reserve(m))
	}
	must(t, p.leave(0))
}

func TestOnlyALivePeersLinkIsAFailure(t *testing.T) {
	for _, leaves := range []bool{false, true} {
		eachCarrier(t, func(t *testing.T, p *pair) {
			t.Parallel()
			link := p.ends[1].Link(0, 0)
			send(t, p.ends[0], p.ends[0].Link(1, 0), 1)
			expect(t, p.ends[1], link, 1)
			if leaves {
				must(t, p.groups[0].Close(nil))
			}
			must(t, p.ends[0].Close())
			for start := time.Now(); len(p.failures) == 0 && time.Since(start) < 4*departureTime; time.Sleep(time.Millisecond) {
				_, _ = link.Receive(&transport.Message{})
			}
			if failed := len(p.failures) > 0; failed == leaves {
				t.Errorf("the peer left: %v, but the transport failed: %v", leaves, failed)
			}
		})
	}
}

func TestQueuesTalkToLinks(t *testing.T) {
	slots, err := memory.MapPrivate(2 * plan.Depth * maxBytes)
	must(t, err)
	defer func() { must(t, memory.Unmap(slots)) }()
	address := uintptr(unsafe.Pointer(&slots[0]))
	eachCarrier(t, func(t *testing.T, p *pair) {
		out, in := backend.HostSlots(address, maxBytes), backend.HostSlots(address+plan.Depth*maxBytes, maxBytes)
		near, far := p.ends[0], p.ends[1].Link(0, 0)
		outbox, inbox := near.Outbox(1, 0, out), near.Inbox(1, 0, in)
		must(t, near.Connected(t.Context()))
		for i := range 12 {
			number, want := backend.FirstCount()+uint32(i), contents(i)
			outbox.Send(uint64(i), copy(slots[out.At(number)-address:], want))
			var receiving sync.WaitGroup
			receiving.Go(func() {
				expect(t, p.ends[1], far, i)
				send(t, p.ends[1], far, i)
			})
			await(t, near, func() bool { return outbox.Sent() == number+1 })
			await(t, near, func() bool {
				header, ok := inbox.Receive(number)
				if ok && (header.Signature != uint64(i) || !bytes.Equal(slots[in.At(number)-address:][:header.Bytes], want)) {
					t.Errorf("frame %d arrived changed", i)
				}
				return ok
			})
			receiving.Wait()
		}
		if held := near.Bytes(); held != 0 && near.String() != "UCX" {
			t.Errorf("the network holds %d bytes besides the slots", held)
		}
	})
}

func TestGoStillPanicsOnceUCXIsLoaded(t *testing.T) {
	newPair(t, config.UCX)
	defer func() { _ = recover() }()
	t.Error(make([]*pair, 1)[0].config)
}

func TestMessagesTakeTurnsOnStreams(t *testing.T) {
	slots, err := memory.MapPrivate(2 * plan.Depth * maxBytes)
	must(t, err)
	defer func() { must(t, memory.Unmap(slots)) }()
	address := uintptr(unsafe.Pointer(&slots[0]))
	out, in := backend.HostSlots(address, maxBytes), backend.HostSlots(address+plan.Depth*maxBytes, maxBytes)
	t.Run("three", func(t *testing.T) {
		p := newPair(t, config.TCP)
		p.config.Streams, p.proxied = 3, true
		ends := p.open(t, 1)
		before, _ := os.ReadDir("/proc/self/fd")
		outbox, inbox, first := ends[1].Outbox(0, 1, out), ends[0].Inbox(1, 1, in), backend.FirstCount()
		const frames = 60
		deadline := time.Now().Add(20 * time.Second)
		for queued, received := 0, 0; received < frames; runtime.Gosched() {
			for sent := int(outbox.Sent() - first); queued < min(frames, sent+plan.Depth); queued++ {
				outbox.Send(uint64(queued), copy(slots[out.At(first+uint32(queued))-address:], contents(queued)))
			}
			if header, ok := inbox.Receive(first + uint32(received)); ok {
				if data := slots[in.At(first+uint32(received))-address:][:header.Bytes]; !bytes.Equal(data, contents(received)) {
					t.Fatalf("frame %d arrived changed", received)
				}
				received++
			} else if time.Now().After(deadline) {
				t.Fatalf("frame %d did not arrive", received)
			}
		}
		if after, _ := os.ReadDir("/proc/self/fd"); len(after)-len(before) != 2*(3+1) { // the streams, and the poller that watches them
			t.Errorf("the two ends took %d descriptors", len(after)-len(before))
		}
	})
}
