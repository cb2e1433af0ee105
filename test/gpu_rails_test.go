package test

import (
	"errors"
	"fmt"
	"os"
	"sync"
	"testing"

	"github.com/shoal/shoal"
	"github.com/shoal/shoal/internal/net/plugin/plugintest"
)

func init() { exercises["rails"] = sendToTheOtherRail }

const letterBytes = 1 << 20

var (
	// driverLocks hold up the allocations of a cluster's emulated GPUs.
	driverLocks [8]sync.Mutex
	// These order the two ranks of the first host.
	holderReady, firstSent, holderDone = make(chan struct{}), make(chan struct{}), make(chan struct{})
)

func awaitDriverLock(ordinal int) error {
	driverLocks[ordinal].Lock()
	defer driverLocks[ordinal].Unlock()
	return nil
}

// sendToTheOtherRail has rank 0 send to rank 3 twice. Rank 1, whose GPU is on that rail, makes no call.
func sendToTheOtherRail(m *member) (err error) {
	holder := os.Getenv("SHOAL_TEST_HOLDER")
	switch m.Rank() {
	case 0:
		<-holderReady
		before := emulated.Traffic(0, 1).Stored
		err = m.Send(background, m.place(shoal.Uint8, letter(0, 3, 0, letterBytes)), 3)
		close(firstSent)
		<-holderDone
		err = errors.Join(err, m.Send(background, m.place(shoal.Uint8, letter(0, 3, 1, letterBytes)), 3))
		if stored := emulated.Traffic(0, 1).Stored - before; (stored == 2*letterBytes) != (holder == "idle" || holder == "gone") {
			err = errors.Join(err, fmt.Errorf("%d bytes were stored in the GPU of rank 1", stored))
		}
	case 1:
		if holder == "busy" {
			driverLocks[1].Lock()
			defer driverLocks[1].Unlock()
		}
		close(holderReady)
		if <-firstSent; holder == "gone" {
			err = m.Close()
		}
		close(holderDone)
	case 3:
		for i := range 2 {
			inbox := m.take(letterBytes)
			err = errors.Join(err, m.Recv(background, inbox, 0), sameBytes(m.read(inbox), letter(0, 3, i, letterBytes)))
		}
	}
	return err
}

func TestSendsReachAnotherRailThroughItsGPU(t *testing.T) {
	for _, c := range []struct {
		holder, disable string
		adapter         int
		fromDevice      bool
	}{{"idle", "0", 1, true}, {"gone", "0", 1, true}, {"busy", "0", 1, false}, {"unused", "1", 0, true}} {
		t.Run(c.holder, func(t *testing.T) {
			p := plugintest.Build(t, 12, "ADAPTERS=2", "MEMORY_KINDS=5")
			for name, value := range map[string]string{
				"NCCL_NET_PLUGIN": p.Path, "NCCL_NET_GDR_LEVEL": "SYS", "NCCL_PXN_DISABLE": c.disable, "SHOAL_TEST_HOLDER": c.holder,
			} {
				t.Setenv(name, value)
			}
			exerciseCluster(t, "rails", 2, 2)
			sent, arrived, fromDevice := p.Count(fmt.Sprint("sent_by_", c.adapter)), p.Count("received_by_1"), p.Count("sent_from_device")
			if sent < 2*letterBytes || arrived < 2*letterBytes || (fromDevice == 2*letterBytes) != c.fromDevice {
				t.Errorf("adapter %d sent %d bytes, adapter 1 received %d, and %d came from a GPU", c.adapter, sent, arrived, fromDevice)
			}
		})
	}
}
