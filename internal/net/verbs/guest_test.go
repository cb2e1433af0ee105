package verbs

import (
	"bytes"
	"cmp"
	"errors"
	"math/rand/v2"
	"os"
	"sync"
	"testing"
	"time"

	"github.com/ebitengine/purego"
	"golang.org/x/sys/unix"

	"github.com/shoal/shoal/internal/memory"
	"github.com/shoal/shoal/internal/net/adapter"
	"github.com/shoal/shoal/internal/net/adapter/adaptertest"
	"github.com/shoal/shoal/internal/net/poll"
	"github.com/shoal/shoal/internal/net/verbs/softroce"
)

func TestOnSoftRoCE(t *testing.T) {
	if !softroce.Inside() {
		softroce.Guest{}.Run(t)
		return
	}
	for name, variables := range map[string]string{"defaults": "", "tuned": "NCCL_IB_QPS_PER_CONNECTION=3 NCCL_IB_ADAPTIVE_ROUTING=1"} {
		t.Run(name, func(t *testing.T) {
			adaptertest.Run(t, adaptertest.Subject{To: 1, Open: func(t *testing.T) adapter.Network { return open(t, variables) }})
		})
	}
	t.Run("SettingsReachTheCable", testSettingsReachTheCable)
	t.Run("SleepersMissNothing", testSleepersMissNothing)
	t.Run("ExtensionsAreAgreed", testExtensionsAreAgreed)
	t.Run("Flush", testFlush)
	t.Run("Fence", testFence)
	t.Run("Fork", testFork)
	t.Run("OnlyTheHandleConnects", testOnlyTheHandleConnects)
	t.Run("Refusals", testRefusals)
	t.Run("NothingLeaks", testNothingLeaks)
	t.Run("NetworksShareTheirAdapters", testNetworksShareTheirAdapters)
	t.Run("AStoppedQueuePairFailsAlone", testAStoppedQueuePairFailsAlone)
	t.Run("CutCable", testCutCable)
	t.Run("LostOffer", testLostOffer)
	t.Run("Flap", testFlap)
	t.Run("DeadPort", testDeadPort)
}

func open(t *testing.T, variables string) adapter.Network {
	n, err := Open(settings(t, variables))
	must(t, err)
	return n
}

const bufferBytes = 1 << 20

// pair is a connection from rxe0 to rxe1, with a buffer at each end.
type pair struct {
	*testing.T
	from, to       adapter.Network
	sender         adapter.Sender
	receiver       adapter.Receiver
	source, target []byte
	out, in        adapter.Region
}

func newPair(t *testing.T, variables string) *pair {
	p := unconnected(t, variables, variables)
	must(t, errors.Join(p.connect()))
	var err error
	p.out, err = p.sender.Register(adapter.Memory{Address: addressOf(&p.source[0]), Bytes: bufferBytes})
	must(t, err)
	p.in, err = p.receiver.Register(adapter.Memory{Address: addressOf(&p.target[0]), Bytes: bufferBytes})
	must(t, err)
	return p
}

func unconnected(t *testing.T, from, to string) *pair {
	mapped, err := memory.MapPrivate(2 * bufferBytes)
	must(t, err)
	p := &pair{T: t, from: open(t, from), to: open(t, to), source: mapped[:bufferBytes], target: mapped[bufferBytes:]}
	t.Cleanup(func() { must(t, errors.Join(p.from.Close(), p.to.Close(), memory.Unmap(mapped))) })
	return p
}

var doorbells sync.Map // of *poll.Doorbell, by network

// await sleeps on the network until the condition holds, so a wake-up that is missed fails the test.
func await(t *testing.T, n adapter.Network, condition func() (bool, error)) error {
	const patience = 20 * time.Second
	found, _ := doorbells.LoadOrStore(n, new(poll.Doorbell))
	for doorbell := found.(*poll.Doorbell); ; {
		doorbell.PrepareSleep()
		if err := n.(adapter.Sleeper).Arm(doorbell.Interrupt); err != nil {
			return err
		}
		if done, err := condition(); done || err != nil {
			return err
		}
		start := time.Now()
		if doorbell.Sleep(patience); time.Since(start) >= patience {
			t.Error("nothing woke the sleeper")
			return os.ErrDeadlineExceeded
		}
	}
}

func (p *pair) dial(handle adapter.Handle) error {
	return await(p.T, p.from, func() (done bool, err error) {
		p.sender, err = p.from.Connect(0, &handle)
		return p.sender != nil, err
	})
}

func (p *pair) accept(listener adapter.Listener) error {
	return await(p.T, p.to, func() (done bool, err error) {
		p.receiver, err = listener.Accept()
		return p.receiver != nil, err
	})
}

func (p *pair) connect() (senders, receivers error) {
	listener, handle, err := p.to.Listen(1)
	must(p.T, err)
	defer func() { must(p.T, listener.Close()) }()
	return p.dial(handle), p.accept(listener)
}

func (p *pair) receive(offset, bytes int) (request adapter.Request) {
	must(p.T, await(p.T, p.to, func() (done bool, err error) {
		request, err = p.receiver.Receive(p.in, addressOf(&p.target[offset]), bytes)
		return request != 0, err
	}))
	return request
}

// send returns when the message has left.
func (p *pair) send(offset, bytes int) error {
	var request adapter.Request
	return await(p.T, p.from, func() (done bool, err error) {
		if request == 0 {
			request, err = p.sender.Send(p.out, addressOf(&p.source[offset]), bytes)
		}
		if request != 0 {
			done, _, err = p.sender.Test(request)
		}
		return done, err
	})
}

func (p *pair) complete(request adapter.Request) error {
	return await(p.T, p.to, func() (done bool, err error) {
		done, _, err = p.receiver.Test(request)
		return done, err
	})
}

func (p *pair) move(length int) {
	p.Helper()
	_, _ = rand.NewChaCha8([32]byte{byte(rand.Uint32())}).Read(p.source[:length])
	request := p.receive(0, length)
	must(p.T, errors.Join(p.send(0, length), p.complete(request)))
	if !bytes.Equal(p.source[:length], p.target[:length]) {
		p.Fatal("the message has changed")
	}
}

func testSettingsReachTheCable(t *testing.T) {
	for _, test := range []struct {
		variables       string
		gid             int
		classes         [2]int
		queuePairs      int
		lastPacketOfAll byte
	}{
		{"", 1, [2]int{}, 1, softroce.WriteLastImmediate},
		{"NCCL_IB_GID_INDEX=2 NCCL_IB_TC=106 NCCL_IB_QPS_PER_CONNECTION=4", 2, [2]int{106, 106}, 4, softroce.WriteLastImmediate},
		{"NCCL_IB_ADDR_RANGE=198.51.0.0/16 NCCL_IB_TC=160 NCCL_IB_FIFO_TC=84 NCCL_IB_ADAPTIVE_ROUTING=1", 2, [2]int{160, 84}, 1, softroce.WriteLast},
	} {
		const messages, length = 8, 20_000
		p, read := newPair(t, test.variables), softroce.Tap(t)
		for range messages {
			p.move(0) // as a header would be, it is no reason to leave a queue pair without data
			p.move(length)
		}
		seen := read()
		seen.WantFlows(t, test.gid, test.classes)
		if seen.Cable < messages*length || len(seen.Writes) != test.queuePairs || seen.Opcodes[test.lastPacketOfAll] < messages {
			t.Errorf("%q gave %+v", test.variables, seen)
		}
	}
}

// testSleepersMissNothing gives each end a goroutine, and goes round every queue several times.
func testSleepersMissNothing(t *testing.T) {
	const messages, length = 10 * depth, 64
	p, sent := newPair(t, "NCCL_IB_QPS_PER_CONNECTION=2"), make(chan error)
	_, _ = rand.NewChaCha8([32]byte{}).Read(p.source[:messages*length])
	go func() {
		var err error
		for i := 0; i < messages && err == nil; i++ {
			err = p.send(i*length, length)
		}
		sent <- err
	}()
	var waiting []adapter.Request
	for posted := 0; posted < messages || len(waiting) > 0; waiting = waiting[1:] {
		for ahead := 1 + rand.N(window); posted < messages && len(waiting) < ahead; posted++ {
			waiting = append(waiting, p.receive(posted*length, length))
		}
		must(t, p.complete(waiting[0]))
	}
	if must(t, <-sent); !bytes.Equal(p.source, p.target) {
		t.Error("the messages have changed")
	}
}

// testExtensionsAreAgreed stands in for a provider that has them. Its queue pairs have options by their adapter.
func testExtensionsAreAgreed(t *testing.T) {
	query, set := api.queryExtensions, api.setExtensions
	defer func() { api.queryExtensions, api.setExtensions = query, set }()
	var options sync.Map
	api.queryExtensions.Address = purego.NewCallback(func(qp, into uintptr) uintptr {
		// A queue pair starts with its context, and that with its device.
		name := text(api.deviceName, *at[uintptr](*at[uintptr](qp)))
		has, _ := options.LoadOrStore(qp, map[string]uint32{"rxe0": 0b011, "rxe1": 0b110}[name])
		at[extensions](into).Options = has.(uint32)
		return 0
	})
	api.setExtensions.Address = purego.NewCallback(func(qp, wanted uintptr) uintptr {
		has, _ := options.Load(qp)
		options.Store(qp, has.(uint32)&at[extensions](wanted).Options)
		return 0
	})
	for receivers, want := range map[string][2]any{"": {uint32(0b010), uint32(0b010)}, "NCCL_IB_ECE_ENABLE=0": {uint32(0b011), nil}} {
		p := unconnected(t, "", receivers)
		must(t, errors.Join(p.connect()))
		var got [2]any
		got[0], _ = options.Load(p.sender.(*sender).queuePairs[0])
		got[1], _ = options.Load(p.receiver.(*receiver).queuePairs[0])
		if got != want {
			t.Errorf("with %q the ends have the options %v, want %v", receivers, got, want)
		}
	}
}

// testFlush passes host memory off as a GPU's, as peer memory lets an adapter treat that.
func testFlush(t *testing.T) {
	p := newPair(t, "")
	var err error
	p.in, err = p.receiver.Register(adapter.Memory{Address: addressOf(&p.target[0]), Bytes: bufferBytes, OnDevice: true})
	must(t, err)
	for range depth + 2 {
		p.move(16)
		later := p.receive(16, 16)
		flush, err := p.receiver.Flush(p.in, addressOf(&p.target[0]), 16)
		must(t, errors.Join(err, p.complete(flush), p.send(16, 16), p.complete(later)))
		if read := byte(p.receiver.(*receiver).flushed); read != p.source[0] {
			t.Fatalf("the flush read %d, and the message starts with %d", read, p.source[0])
		}
	}
}

func testFence(t *testing.T) {
	p := newPair(t, "")
	fence := p.target[bufferBytes-adapter.FenceBytes:]
	var err error
	p.in, err = p.receiver.Register(adapter.Memory{Address: addressOf(&p.target[0]), Bytes: bufferBytes, OnDevice: true, Fence: addressOf(&fence[0])})
	must(t, err)
	r := p.receiver.(*receiver)
	if keys := r.regions[p.in]; keys.ordered == 0 || r.regions[keys.ordered].remoteKey == keys.remoteKey {
		t.Error("the fence has the key of the data, whose ordering is relaxed")
	}
	for i := range depth + 2 {
		p.move(16)
		r.flushed = uint64(i + 1)
		flush, err := p.receiver.Flush(p.in, addressOf(&p.target[0]), 16)
		if must(t, errors.Join(err, p.complete(flush))); fence[0] != byte(i+1) || !bytes.Equal(p.source[:32], p.target[:32]) {
			t.Fatalf("flush %d left %v in the fence, and the message is %v", i+1, fence, p.target[:32])
		}
	}
}

// testFork writes to the registered pages while a child shares them, as a data loader's parent does.
func testFork(t *testing.T) {
	p := newPair(t, "")
	p.move(bufferBytes)
	child, _, errno := unix.RawSyscall(unix.SYS_CLONE, uintptr(unix.SIGCHLD), 0, 0)
	for errno == 0 && child == 0 {
		_, _, _ = unix.RawSyscall6(unix.SYS_PPOLL, 0, 0, 0, 0, 0, 0)
	}
	if errno != 0 {
		t.Fatal(errno)
	}
	defer func() {
		must(t, unix.Kill(int(child), unix.SIGKILL))
		_, _ = unix.Wait4(int(child), nil, 0, nil)
	}()
	clear(p.target)
	p.move(bufferBytes)
}

func testOnlyTheHandleConnects(t *testing.T) {
	p := unconnected(t, "", "")
	listener, handle, err := p.to.Listen(1)
	must(t, err)
	wrong := handle
	wrong[0]++ // of the secret
	if err := p.dial(wrong); err == nil {
		t.Fatal("a handle with another secret connects")
	}
	wantWords(t, p.dial(adapter.Handle{}), "not from a listener")
	must(t, errors.Join(p.dial(handle), p.accept(listener)))
	wantWords(t, p.dial(handle), "has its connection already")
	must(t, listener.Close())
}

func testRefusals(t *testing.T) {
	_, err := Open(settings(t, "NCCL_IB_GID_INDEX=9"))
	wantWords(t, err, "adapter rxe0:1", "NCCL_IB_GID_INDEX=9", "1 for 192.0.2.1")

	senders, receivers := unconnected(t, "NCCL_IB_QPS_PER_CONNECTION=2", "").connect()
	wantWords(t, senders, "adapter rxe0:1", "NCCL_IB_QPS_PER_CONNECTION")
	wantWords(t, receivers, "adapter rxe1:1", "NCCL_IB_QPS_PER_CONNECTION")

	p := newPair(t, "")
	address := addressOf(&p.target[0])
	_, err = p.receiver.Receive(p.in, address+1, bufferBytes)
	wantWords(t, err, "outside its region")
	if p.to.Adapters()[1].DmaBuf {
		t.Errorf("Soft-RoCE is said to take a dma-buf: %+v", p.to.Adapters())
	}
	_, err = p.receiver.Register(adapter.Memory{Address: address, Bytes: 4096, OnDevice: true, DmaBuf: &adapter.DmaBuf{FD: -1}})
	wantWords(t, err, "adapter rxe1:1", "GPU's memory", "not supported")
	p.move(100)
}

func descriptors(t *testing.T) int {
	open, err := os.ReadDir("/proc/self/fd")
	must(t, err)
	return len(open)
}

func testNetworksShareTheirAdapters(t *testing.T) {
	pairs := []*pair{newPair(t, "")}
	before := descriptors(t)
	for range 10 {
		pairs = append(pairs, newPair(t, ""))
	}
	for _, p := range pairs {
		p.move(100)
	}
	if after := descriptors(t); after > before {
		t.Errorf("20 more networks took %d descriptors", after-before)
	}
	must(t, errors.Join(pairs[0].from.Close(), pairs[0].to.Close()))
	pairs[1].move(100)
}

func testNothingLeaks(t *testing.T) {
	before := descriptors(t)
	t.Run("use", func(t *testing.T) {
		p := newPair(t, "")
		p.move(100)
		_, handle, err := p.to.Listen(0)
		must(t, err)
		_, err = p.from.Connect(1, &handle) // and both are abandoned
		must(t, err)
	})
	status, err := os.ReadFile("/proc/self/status")
	if must(t, err); descriptors(t) != before || !bytes.Contains(bytes.Join(bytes.Fields(status), nil), []byte("VmPin:0kB")) {
		t.Errorf("%d descriptors became %d, and the status is\n%s", before, descriptors(t), status)
	}
}

// testAStoppedQueuePairFailsAlone stands in for a driver that reports an event. What had arrived before is not lost.
func testAStoppedQueuePairFailsAlone(t *testing.T) {
	p := newPair(t, "")
	arrived, awaited := p.receive(0, 100), p.receive(100, 100)
	must(t, p.send(0, 100))
	get, acknowledge := api.getEvent, api.ackEvent
	defer func() { api.getEvent, api.ackEvent = get, acknowledge }()
	events := []asyncEvent{{subject: p.receiver.(*receiver).queuePairs[0], kind: eventQPFatal}}
	api.ackEvent.Address = purego.NewCallback(func(uintptr) { events = events[1:] })
	api.getEvent.Address = purego.NewCallback(func(_, into uintptr) int32 {
		if len(events) == 0 {
			return -1
		}
		*at[asyncEvent](into) = events[0]
		return 0
	})
	time.Sleep(100 * time.Millisecond) // Soft-RoCE acknowledges a message before it completes the receive
	must(t, errors.Join(p.to.Check(), p.complete(arrived)))
	wantWords(t, p.complete(awaited), "adapter rxe1:1", "catastrophic error", "the peer's rxe0:1")
}

func testCutCable(t *testing.T) {
	p := newPair(t, "NCCL_IB_TIMEOUT=16 NCCL_IB_RETRY_CNT=3")
	p.move(100)
	p.receive(0, 100)
	must(t, await(t, p.from, func() (bool, error) {
		s := p.sender.(*sender)
		s.poll()
		return s.offered == 2, nil
	}))
	softroce.Cut(t)
	wantWords(t, p.send(0, 100), "adapter rxe0:1", "rxe1:1 at GID 192.0.2.2", "a cable is cut")
}

// testLostOffer has adapters that never give up. A peer that is merely idle is no fault.
func testLostOffer(t *testing.T) {
	p := newPair(t, "NCCL_IB_TIMEOUT=0 SHOAL_TIMEOUT=3s")
	patient := p.receive(0, 100)
	watch := func() (err error) {
		for start := time.Now(); err == nil && time.Since(start) < 2500*time.Millisecond; time.Sleep(20 * time.Millisecond) {
			must(t, p.to.Check())
			_, _, err = p.receiver.Test(patient)
		}
		return err
	}
	must(t, watch())
	softroce.Cut(t)
	p.receive(100, 100)
	wantWords(t, cmp.Or(watch(), watch()), "adapter rxe1:1", "nothing was acknowledged", "a cable is cut")
}

func testFlap(t *testing.T) {
	p := newPair(t, "")
	plugIn := softroce.Unplug(t)
	must(t, p.to.Check())
	if p.to.(*network).ports[1].downSince.IsZero() {
		t.Error("the port's event did not come")
	}
	plugIn()
	if p.move(100); !p.to.(*network).ports[1].downSince.IsZero() {
		t.Error("the port still counts as down")
	}
}

func testDeadPort(t *testing.T) {
	p, idle := newPair(t, "SHOAL_TIMEOUT=4s"), newPair(t, "SHOAL_TIMEOUT=4s")
	request := p.receive(0, 100)
	softroce.Unplug(t)
	start := time.Now()
	wantWords(t, p.complete(request), "adapter rxe1:1", "has been down", "check the cable")
	t.Log("named after", time.Since(start))
	wantWords(t, await(t, idle.to, func() (bool, error) { return false, nil }), "adapter rxe1:1", "has been down")
	_, _, err := p.to.Listen(1)
	wantWords(t, err, "adapter rxe1:1", "is down")
	_, err = Open(settings(t, ""))
	wantWords(t, err, "rxe0:1 is DOWN, rxe1:1 is DOWN")
	if active := ActivePorts(); active != nil {
		t.Errorf("%v are active", active)
	}
}
