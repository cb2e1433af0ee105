package test

import (
	"context"
	"errors"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/shoal/shoal"
	"github.com/shoal/shoal/internal/device/driver"
)

// slowDriver stands for a driver whose lock another thread holds.
type slowDriver struct {
	driver.Driver
	before  func(ordinal int) error
	devices sync.Map
}

type slowDevice struct {
	driver.Device
	before func() error
}

func (d *slowDriver) Open(ordinal int) (driver.Device, error) {
	device, err := d.Driver.Open(ordinal)
	if err != nil {
		return nil, err
	}
	slow, _ := d.devices.LoadOrStore(ordinal, &slowDevice{device, func() error { return d.before(ordinal) }})
	return slow.(*slowDevice), nil
}

func (d *slowDevice) AllocScratch(bytes int) (driver.Ptr, error) {
	if err := d.before(); err != nil {
		return 0, err
	}
	return d.Device.AllocScratch(bytes)
}

func (d *slowDevice) Reaches(address driver.Ptr, bytes int) bool {
	return d.before() == nil && d.Device.Reaches(address, bytes)
}

func (d *slowDevice) EnablePeer(peer driver.Device) error {
	return d.Device.EnablePeer(peer.(*slowDevice).Device)
}

// driverLock holds up the driver of the first GPU from hold until release.
type driverLock struct {
	held    atomic.Bool
	waiters atomic.Int32
}

func (l *driverLock) hold()    { l.held.Store(true) }
func (l *driverLock) release() { l.held.Store(false) }

func (l *driverLock) machine() gpuMachine {
	machine := nvLinkMachine
	machine.before = func(ordinal int) error {
		if ordinal != 0 || !l.held.Load() {
			return nil
		}
		for l.waiters.Add(1); l.held.Load(); {
			time.Sleep(time.Millisecond)
		}
		return nil
	}
	return machine
}

// A thread that frees memory holds the driver's lock until the rank's kernels have ended.
func TestAPeerThatWaitsForTheDriverKeepsNoOtherFromConnecting(t *testing.T) {
	var lock driverLock
	w, _ := lock.machine().open(t, 3, 1<<20)
	defer lock.release()
	receiver, awaited, other := w.ranks[0], w.ranks[1], w.ranks[2]
	data := letter(1, 0, 0, 999)
	in, out, unasked := receiver.take(len(data)), awaited.place(shoal.Uint8, data), other.take(1)
	must(t, receiver.Recv(background, in, 1, shoal.OnStream(receiver.stream)))

	lock.hold()
	sent := make(chan error, 1)
	go func() { sent <- other.Send(background, unasked, 0) }()
	for lock.waiters.Load() == 0 {
		time.Sleep(time.Millisecond)
	}
	ctx, cancel := context.WithTimeout(background, 10*time.Second)
	defer cancel()
	must(t, errors.Join(awaited.Send(ctx, out, 0), receiver.Wait(ctx, receiver.stream)))
	lock.release()
	must(t, errors.Join(<-sent, sameBytes(receiver.read(in), data)))
}

// A rank may ask for a peer's host memory as soon as it knows of the demotion, which can be before the peer does.
func TestDemotedRanksAgreeBeforeTheyConnect(t *testing.T) {
	t.Setenv("NCCL_DEBUG_FILE", os.DevNull)
	machine := nvLinkMachine
	machine.broken = func(int, int) bool { return true }
	ordinals := []int{0, 1, 2, 3, 4, 5, 6, 7}
	first, _ := machine.open(t, len(ordinals), 1)
	must(t, first.close())
	for range 20 {
		w := newWorldOnGPUs(t, 1, ordinals...)
		ctx, cancel := context.WithTimeout(background, 10*time.Second)
		w.each(t, func(m *member) error {
			return errors.Join(m.Barrier(ctx, shoal.OnStream(m.stream)), m.Wait(ctx, m.stream))
		})
		cancel()
		must(t, w.close())
	}
}

// A socket for each would use up the descriptors of both processes, as would closing with that many.
func TestManyRegistrationsShareFewSockets(t *testing.T) {
	const count = 200
	var lock driverLock
	w, _ := lock.machine().open(t, 2, 1<<20)
	defer lock.release()
	owner, errs := w.ranks[1], make([]error, count)
	lock.hold()
	var registering sync.WaitGroup
	for i := range count {
		b := owner.take(256)
		registering.Go(func() { _, errs[i] = owner.register(b) })
	}
	time.Sleep(500 * time.Millisecond)
	asked := lock.waiters.Load()
	lock.release()
	registering.Wait()
	if must(t, errors.Join(errs...)); asked > count/10 {
		t.Errorf("the peer had %d requests at once", asked)
	}
}

func TestADeadlineEndsACallThatConnects(t *testing.T) {
	var lock driverLock
	w, _ := lock.machine().open(t, 2, 1<<20)
	defer lock.release()
	lock.hold()
	ctx, cancel := context.WithTimeout(background, 200*time.Millisecond)
	defer cancel()
	err := w.ranks[1].Send(ctx, w.ranks[1].take(1), 0)
	if !errors.Is(err, shoal.ErrTimeout) || !strings.Contains(err.Error(), "Rank 1 gave up on connecting to a peer") {
		t.Errorf("the send gave %v", err)
	}
}
