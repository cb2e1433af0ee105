package test

import (
	"errors"
	"fmt"
	"reflect"
	"testing"
	"time"

	"github.com/shoal/shoal"
	"github.com/shoal/shoal/internal/comm"
	"github.com/shoal/shoal/internal/device/emulator"
	"github.com/shoal/shoal/internal/plan"
)

// core is what the C front ends call.
func (m *member) core() *comm.Comm {
	return (*comm.Comm)(reflect.ValueOf(m.Comm).Elem().FieldByName("core").UnsafePointer())
}

// register is ncclCommRegister for any kind of memory, which the Go API lacks. It waits until the peers have answered.
func (m *member) register(b shoal.Buffer) (deregister func() error, err error) {
	core := m.core()
	registration, err := core.RegisterLocally(b.Pointer(), b.Len()*b.Type().Size(), true)
	if err != nil {
		return nil, err
	}
	<-registration.Offered()
	return func() error { return core.Deregister(background, registration) }, nil
}

// registerAll registers each rank's memory until its communicator closes.
func (w *world) registerAll(t failer) {
	w.each(t, func(m *member) error { _, err := m.register(m.memory); return err })
}

// wantDirect checks how many of the calls that run makes go straight between the ranks' buffers.
func (m *member) wantDirect(want uint64, run func() error) error {
	before := m.Stats().DirectCalls
	if err := run(); err != nil {
		return err
	}
	if got := m.Stats().DirectCalls - before; got != want {
		return fmt.Errorf("%d calls were direct, want %d", got, want)
	}
	return nil
}

func fusedAllReduce(seed int) trial {
	return trial{
		Collective: plan.AllReduce, Algorithm: shoal.DDATree, Protocol: shoal.Simple, Type: shoal.Float32, Count: 9001,
		InPlace: uint64(seed), Seed: uint64(seed),
	}
}

func (m *member) playDirect(want uint64, tr trial) error {
	m.used = 256 * m.Rank()
	return m.wantDirect(want, func() error { return m.play(tr) })
}

// checkRegistration registers, deregisters and frees again and again, with no step that ranks take together.
func checkRegistration(m *member) error {
	const bytes = 2 << 20
	ordinary := m.memory
	defer func() { m.memory = ordinary }()
	for round := range 12 {
		allocate := m.device.Alloc
		if (round/2+m.Rank())%2 == 1 {
			allocate = m.device.AllocMappable
		}
		address, err := allocate(bytes)
		if err != nil {
			return err
		}
		m.memory = shoal.Device(address, shoal.Uint8, bytes)
		deregister, err := m.register(m.memory)
		if err != nil {
			return err
		}
		err = errors.Join(m.playDirect(1, fusedAllReduce(round)), m.passAround(1<<20, 1), deregister(), m.playDirect(0, fusedAllReduce(round+1)))
		if err := errors.Join(err, m.device.Free(address)); err != nil {
			return err
		}
	}
	m.memory = ordinary
	return reuseAnAddress(m)
}

// reuseAnAddress has rank 0 free and register memory again while rank 1, which waits for it, cannot unmap the old.
func reuseAnAddress(m *member) (err error) {
	const bytes = 2 << 20
	m.used = 0
	for round := 0; round < 2 && m.Rank() == 1; round++ {
		in := m.take(bytes)
		err = errors.Join(err, m.wantDirect(1, func() error { return m.Recv(background, in, 0) }), sameBytes(m.read(in), letter(0, 1, round, bytes)))
	}
	for round := 0; round < 2 && m.Rank() == 0; round++ {
		address, noMemory := m.device.Alloc(bytes)
		out := shoal.Device(address, shoal.Uint8, bytes)
		deregister, refused := m.register(out)
		if err := errors.Join(err, noMemory, refused); err != nil {
			return err
		}
		m.write(out, letter(0, 1, round, bytes))
		err = m.Send(background, out, 1)
		time.Sleep(50 * time.Millisecond) // for the peer to queue its next receive
		err = errors.Join(err, deregister(), m.device.Free(address))
	}
	return errors.Join(err, m.Barrier(background))
}

// passAround sends to the next rank, and checks how many receives were direct.
func (m *member) passAround(bytes int, direct uint64) error {
	m.used = 0
	next, previous := (m.Rank()+1)%m.Size(), (m.Rank()+m.Size()-1)%m.Size()
	out, in := m.place(shoal.Uint8, letter(m.Rank(), next, 0, bytes)), m.take(bytes)
	return m.wantDirect(direct, func() error {
		var group shoal.Group
		return errors.Join(m.Send(background, out, next, shoal.InGroup(&group)), m.Recv(background, in, previous, shoal.InGroup(&group)),
			group.Run(background), sameBytes(m.read(in), letter(previous, m.Rank(), 0, bytes)))
	})
}

// twoDevices has a device for each rank, since freeing memory waits for a whole device.
func twoDevices(t *testing.T) *world {
	if must(t, installGPU()); realGPU() {
		t.Skip("needs two devices; on one, TestRanksAsProcesses checks registration under MPS")
	}
	return newSpreadWorld(t, 2)
}

func TestRegistrationFollowsFreeAndReuse(t *testing.T) { twoDevices(t).each(t, checkRegistration) }

// Each collective with a direct form runs on registered memory, with enough data that its blocks draw their shares. An
// all-to-all in place on any rank falls back, and so does a sum of parts that are not aligned.
func TestDirectCollectives(t *testing.T) {
	t.Setenv("SHOAL_MAX_BLOCKS", "2")
	for _, size := range []int{2, 3, 4, 8} {
		w := newWorld(t, onGPU, size)
		w.registerAll(t)
		for i, c := range []plan.Collective{plan.AllGather, plan.ReduceScatter, plan.AllToAll, plan.Broadcast, plan.AllReduce} {
			for variant := range uint64(4) {
				inParts, outParts := c.Parts(size)
				tr := trial{
					Collective: c, Protocol: shoal.Simple, Algorithm: shoal.DDAFlat, Type: shoal.BFloat16, Seed: variant,
					Count: 150_000/max(inParts, outParts)&^7 + int(variant/3), InPlace: []uint64{0, ^uint64(0), 2, 0}[variant],
				}
				if c == plan.Broadcast {
					tr.Algorithm, tr.Root = shoal.DDATree, (i+int(variant))%size
				}
				if c == plan.AllReduce {
					tr.Algorithm, tr.Type = shoal.DDATree, []shoal.Type{shoal.BFloat16, shoal.Float32}[variant%2]
				}
				if c.Reduces() {
					tr.Op = []shoal.Op{shoal.Sum, shoal.Avg, shoal.Max, shoal.Sum}[variant]
				}
				direct := uint64(1)
				if c == plan.AllToAll && tr.InPlace != 0 || c == plan.ReduceScatter && variant == 3 {
					direct = 0
				}
				must(t, w.ranks[0].wantDirect(direct, func() error { w.run(t, tr).checkTraffic(t); return nil }))
			}
		}
		must(t, w.close())
	}
}

func TestOneUnregisteredRankStagesACollectiveButNotTheOthersSends(t *testing.T) {
	twoDevices(t).each(t, func(m *member) (err error) {
		if m.Rank() == 1 {
			_, err = m.register(m.memory)
		}
		return errors.Join(err, m.playDirect(0, fusedAllReduce(0)), m.passAround(3<<20+5, uint64(1-m.Rank())), m.passAround(1000, 0))
	})
}

func TestARegisteredSendOfOneBlockIsDirect(t *testing.T) {
	t.Setenv("SHOAL_MAX_BLOCKS", "1")
	w := twoDevices(t)
	w.registerAll(t)
	w.each(t, func(m *member) error { return m.passAround(2<<20+5, 1) })
}

// The emulator faults if a kernel touches memory that its GPU has no access to.
func TestMemoryThatPeersCannotAddressIsStaged(t *testing.T) {
	const bytes = 4 << 20
	twoDevices(t).each(t, func(m *member) error {
		pool, noPool := emulated.AllocPool(m.Rank(), bytes)
		closed, noClosed := emulated.AllocVirtual(m.Rank(), emulator.Virtual{Segments: []int{bytes}, Descriptors: true})
		open, noOpen := emulated.AllocVirtual(m.Rank(), emulator.Virtual{Segments: []int{bytes / 2, bytes / 2}, PeerAccess: true})
		ordinary, err := m.memory, errors.Join(noPool, noClosed, noOpen)
		defer func() { m.memory = ordinary }()
		for i, address := range []uintptr{pool, closed, open} {
			m.memory = shoal.Device(address, shoal.Uint8, bytes)
			deregister, refused := m.register(m.memory)
			if refused != nil {
				return errors.Join(err, refused)
			}
			direct := uint64(i / 2)
			err = errors.Join(err, m.playDirect(direct, fusedAllReduce(i)), m.passAround(2<<20, direct), deregister(), m.device.Free(address))
		}
		return err
	})
}

func TestAGraphThatOutlivesItsRegistrationIsStaged(t *testing.T) {
	twoDevices(t).each(t, func(m *member) error {
		deregister, err := m.register(m.memory)
		if err != nil {
			return err
		}
		script := fusedAllReduce(0).write(m.Size())
		st := script.stage(m)
		before := m.read(st.area)
		graph, err := m.device.Capture(m.stream, func() error { return script.prepare(m, st)(shoal.OnStream(m.stream)) })
		replay := func() error {
			m.write(st.area, before)
			return errors.Join(m.device.Replay(graph, m.stream), m.Wait(background, m.stream), st.verify(m))
		}
		if err := errors.Join(err, m.wantDirect(1, replay), deregister()); err != nil {
			return err
		}
		// Other memory must not take the place that the graph names.
		if _, err := m.register(m.memory.Sub(4<<20, 8<<20)); err != nil {
			return err
		}
		return errors.Join(m.wantDirect(0, replay), m.device.DestroyGraph(graph))
	})
}

func TestDeregisteringWaitsOnlyForCallsOnThatMemory(t *testing.T) {
	w := twoDevices(t)
	sender, receiver := w.ranks[0], w.ranks[1]
	data := letter(0, 1, 0, 2<<20)
	out, idle, in := sender.place(shoal.Uint8, data), sender.take(1<<20), receiver.take(len(data))
	deregisterOut, err := sender.register(out)
	must(t, err)
	deregisterIdle, err := sender.register(idle)
	must(t, errors.Join(err, sender.Send(background, out, 1, shoal.OnStream(sender.stream))))
	must(t, deregisterIdle())

	done := make(chan error)
	go func() { done <- deregisterOut() }()
	select {
	case err := <-done:
		t.Fatalf("deregistering returned %v before the peer had read the memory", err)
	case <-time.After(100 * time.Millisecond):
	}
	must(t, receiver.wantDirect(1, func() error { return receiver.Recv(background, in, 0) }))
	must(t, errors.Join(<-done, sameBytes(receiver.read(in), data)))
}

// Nothing shows when a replay runs, so no row may change once deregistering has returned.
func TestAGraphKeepsARegistrationThatOutlastsDeregistering(t *testing.T) {
	w := twoDevices(t)
	early, late := w.ranks[0], w.ranks[1]
	_, err := late.register(late.memory)
	must(t, err)
	deregister, err := early.register(early.memory)
	must(t, err)
	buffers := []shoal.Buffer{early.take(40_000), late.take(40_000)}
	w.each(t, func(m *member) error { return errors.Join(m.queueMax(buffers[m.Rank()]), m.Wait(background, m.stream)) })
	graph, err := early.device.Capture(early.stream, func() error { return early.queueMax(buffers[0]) })
	must(t, errors.Join(err, early.queueMax(buffers[0]), deregister()))
	must(t, errors.Join(early.device.Replay(graph, early.stream), early.device.Replay(graph, early.stream)))
	must(t, late.wantDirect(3, func() error {
		err := errors.Join(late.queueMax(buffers[1]), late.Wait(background, late.stream))
		time.Sleep(200 * time.Millisecond) // for the rest of the deregistration
		return errors.Join(err, late.queueMax(buffers[1]), late.queueMax(buffers[1]), late.Wait(background, late.stream))
	}))
	must(t, errors.Join(early.Wait(background, early.stream), early.device.DestroyGraph(graph)))
}

// A rank whose call has failed may reuse its buffers, whatever a late peer's kernel does.
func TestLatePeerLeavesAFailedCallsBuffersAlone(t *testing.T) {
	w := twoDevices(t)
	w.registerAll(t)
	w.each(t, func(m *member) error { return m.playDirect(1, fusedAllReduce(0)) })
	early, late := w.ranks[0], w.ranks[1]
	queue := func(m *member, b shoal.Buffer) error {
		return m.AllReduce(background, b, b, shoal.Sum, shoal.OnStream(m.stream), shoal.WithAlgorithm(shoal.DDATree), shoal.WithProtocol(shoal.Simple))
	}
	data := letter(0, 1, 0, 40_000)
	mine, theirs := early.place(shoal.Int32, data), late.place(shoal.Int32, data)
	graph, err := late.device.Capture(late.stream, func() error { return queue(late, theirs) })
	must(t, errors.Join(err, queue(early, mine)))
	early.Abort()
	must(t, early.device.Synchronize(early.stream))
	must(t, errors.Join(late.device.Replay(graph, late.stream), late.device.Synchronize(late.stream), late.device.DestroyGraph(graph)))
	must(t, sameBytes(early.read(mine), data))
}
