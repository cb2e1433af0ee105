package test

import (
	"errors"
	"math/rand/v2"
	"os"
	"testing"

	"github.com/shoal/shoal"
	"github.com/shoal/shoal/internal/reduce"
)

// A rank that is a process reaches its peers through passed descriptors and IPC handles, which ranks
// that are goroutines never use.
var allRounder = defineRole("all-rounder", func() error {
	e := engine(os.Getenv("SHOAL_TEST_ENGINE"))
	var options []shoal.CommOption
	if e == onGPU {
		options = append(options, shoal.OnGPU(0))
	}
	comm, err := shoal.Init(background, options...)
	if err != nil {
		return err
	}
	m, err := newMember(comm, e, 0, defaultMemory)
	rng := rand.New(rand.NewPCG(3, 4))
	for tr := range combinations {
		if err == nil {
			m.used, tr.Type = 0, shoal.Type(rng.IntN(int(reduce.NumTypes)))
			err = m.play(complete(rng, tr, m.Size(), 1<<20))
		}
	}
	if err == nil {
		err = checkWindows(m)
	}
	if err == nil && e == onGPU {
		err = errors.Join(replayGraphs(m, 12), queueBackToBack(m, true), crossCommunicators(m), exchangeLetters(m), replayMixedGroup(m),
			replayAcrossSuspension(m))
	}
	if err == nil && e == onGPU && !partsOf(comm).GPURouter.GPUs.StreamWaits {
		err = checkRegistration(m)
	}
	if err == nil {
		err = outliveTheRoot(m)
	}
	return errors.Join(err, comm.Close())
})

// outliveTheRoot receives a broadcast whose root has already closed.
func outliveTheRoot(m *member) error {
	m.used = 0
	b := m.place(shoal.Int64, bytesOf(m.Rank()+77))
	if m.Rank() != 0 {
		listen[bool]()
	}
	return errors.Join(m.Broadcast(background, b, b, 0, shoal.WithAlgorithm(shoal.DDAFlat), shoal.WithProtocol(shoal.Simple)),
		sameBytes(m.read(b), bytesOf(77)))
}

func TestRanksAsProcesses(t *testing.T) {
	bothEngines(t, func(t *testing.T, e engine) {
		if e == onGPU && !realGPU() {
			t.Skip("the emulator's memory cannot be shared between processes")
		}
		job := allRounder.startJob(t, 3, "SHOAL_TEST_ENGINE="+string(e), "CUDA_DEVICE_MAX_CONNECTIONS=8")
		job[0].finish()
		for _, p := range job[1:] {
			p.tell(true)
		}
		for _, p := range job[1:] {
			p.finish()
		}
	})
}
