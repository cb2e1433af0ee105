package test

import (
	"errors"
	"math/rand/v2"
	"testing"

	"github.com/shoal/shoal"
	"github.com/shoal/shoal/internal/plan"
)

// newMixedWorld gives each rank its own engine.
func newMixedWorld(t *testing.T, engines ...engine) *world {
	must(t, installGPU())
	id, err := shoal.NewID()
	must(t, err)
	w, errs := &world{ranks: make([]*member, len(engines))}, make(chan error)
	for rank, e := range engines {
		go func() {
			var options []shoal.CommOption
			if e == onGPU {
				options = append(options, shoal.OnGPU(0))
			}
			comm, err := shoal.Join(background, id, rank, len(engines), options...)
			if err == nil {
				w.ranks[rank], err = newMember(comm, e, 0, defaultMemory)
			}
			errs <- err
		}()
	}
	for range engines {
		err = errors.Join(err, <-errs)
	}
	must(t, err)
	t.Cleanup(func() { must(t, w.close()) })
	return w
}

func squeezeEveryCollective(t *testing.T, w *world) {
	rng := rand.New(rand.NewPCG(scheduleSeed, 3))
	for _, collective := range compressibleCollectives {
		for _, most := range []int{40, 9000} {
			w.squeeze(t, drawSqueeze(rng, collective, most))
		}
		// Exact calls use the same links in between.
		w.each(t, func(m *member) error {
			m.used = 0
			return m.play(trial{Collective: collective, Type: shoal.Int32, Count: 999})
		})
	}
}

func TestCompressedCallsOverTheNetwork(t *testing.T) {
	t.Setenv("SHOAL_P2P_DISABLE", "1")
	eachNet(t, func(t *testing.T) {
		bothEngines(t, func(t *testing.T, e engine) { squeezeEveryCollective(t, newWorld(t, e, 3)) })
	})
}

func TestCompressedCallsBetweenCPUsAndGPUs(t *testing.T) {
	t.Setenv("SHOAL_SOCKET_IFNAME", "=lo")
	w := newMixedWorld(t, onGPU, onHost, onGPU, onHost)
	squeezeEveryCollective(t, w)
	must(t, w.close())
	if !testing.Short() { // several pieces in each of the four lanes
		s := squeeze{Collective: plan.AllReduce, Compression: shoal.CompressFP8, Type: shoal.BFloat16, Count: 1_600_001}
		newMixedWorld(t, onHost, onGPU).squeeze(t, s)
	}
}
