package test

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/shoal/shoal"
	"github.com/shoal/shoal/internal/device/devicetest"
	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/device/emulator"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/reduce"
)

// emulateAMD gives the test eight GPUs with 64 lanes, 64-byte lines and FNUZ, each a CPX partition.
func emulateAMD(t *testing.T, changes ...func(*emulator.Options)) *emulator.Emulator {
	must(t, installGPU())
	if realGPU() {
		t.Skip("the other tests use the real GPU")
	}
	options := emulatorOptions()
	options.Vendor, options.Devices, options.Processors = driver.AMD, 8, 38
	for _, change := range changes {
		change(&options)
	}
	amd, err := emulator.New(options)
	must(t, err)
	restore := devicetest.UseDriver(amd)
	t.Cleanup(func() {
		restore()
		must(t, amd.Close())
	})
	return amd
}

// SHOAL_TEST_VENDOR=amd runs all the other GPU tests in the same way.
func TestAMDCombinations(t *testing.T) {
	emulateAMD(t)
	for _, size := range []int{3, 8} {
		t.Run(fmt.Sprint(size, " ranks"), func(t *testing.T) {
			w, rng := newWorld(t, onGPU, size), rand.New(rand.NewPCG(scheduleSeed, uint64(size)))
			for tr := range combinations {
				tr.Type = shoal.Type(rng.IntN(int(reduce.NumTypes)))
				o := w.run(t, complete(rng, tr, size, dataBudget(onGPU)/2))
				o.checkChoice(t)
				o.checkTraffic(t)
			}
		})
	}
}

// Two blocks make every slot fill up and come round again.
func TestAMDLongPipelines(t *testing.T) {
	emulateAMD(t)
	t.Setenv("SHOAL_MAX_BLOCKS", "2")
	w := newSpreadWorld(t, 2)
	for _, protocol := range protocols {
		for _, algorithm := range []shoal.Algorithm{shoal.DDATree, shoal.Ring} {
			tr := trial{Collective: plan.AllReduce, Algorithm: algorithm, Protocol: protocol, Type: shoal.Float32, Count: 400_003, Seed: scheduleSeed}
			w.run(t, tr).checkChoice(t)
		}
	}
}

func TestAMDCompression(t *testing.T) {
	emulateAMD(t)
	w, rng := newSpreadWorld(t, 3), rand.New(rand.NewPCG(scheduleSeed, 1))
	for _, collective := range compressibleCollectives {
		w.squeeze(t, drawSqueeze(rng, collective, 5000))
	}
}

func TestAMDFloat8(t *testing.T) {
	emulateAMD(t)
	w := newSpreadWorld(t, 2)
	for _, kind := range []shoal.Type{shoal.Float8E4M3FNUZ, shoal.Float8E5M2FNUZ} {
		for i, op := range opsOf(kind) {
			w.run(t, trial{Collective: plan.AllReduce, Type: kind, Op: op, Count: 20_011, Seed: scheduleSeed + uint64(i)})
		}
	}
}

func TestRanksWithDifferentFloat8Refuse(t *testing.T) {
	bothEngines(t, func(t *testing.T, e engine) {
		w := newWorld(t, e, 2)
		defer w.close() // it repeats the error
		for _, err := range w.try(func(m *member) error {
			data := m.memory.Sub(0, 64).As([]shoal.Type{shoal.Float8E4M3, shoal.Float8E4M3FNUZ}[m.Rank()])
			return m.AllReduce(background, data, data, shoal.Sum)
		}) {
			wantText(t, err, "x f8e4m3,", "x f8e4m3fnuz,")
		}
	})
}

func TestAMDTrafficUsesAllSevenLinks(t *testing.T) {
	emulateAMD(t)
	w := newSpreadWorld(t, 8)
	if blocks := partsOf(w.ranks[0].Comm).Connections.Sizes.Blocks; blocks != 32 {
		t.Errorf("a CPX partition gets %d blocks, want 32", blocks)
	}
	const root, elements = 3, 7 * 8 * 8 << 8 // which rings and the direct algorithms all divide evenly
	for collective := range plan.Barrier {
		for _, algorithm := range []shoal.Algorithm{0, shoal.Ring} {
			if algorithm == shoal.Ring && (collective.Rooted() || !plan.Applies(collective, plan.Ring)) {
				continue
			}
			count := elements / max(collective.Parts(8))
			o := w.run(t, trial{Collective: collective, Algorithm: algorithm, Type: shoal.Int32, Count: count, Root: root, Seed: scheduleSeed})
			for rank := range o.sent {
				var links []uint64 // both ways
				for peer := range o.sent {
					if peer != rank {
						links = append(links, o.sent[rank][peer]+o.sent[peer][rank])
					}
				}
				if least := slices.Min(links); (rank == root || !collective.Rooted()) && (least == 0 || least != slices.Max(links)) {
					t.Errorf("%v as %v: the links of rank %d carry %v bytes", collective, o.choice, rank, links)
				}
			}
		}
	}
}

// A block copies for one peer after another, so the links work together only if the blocks start with different peers.
// The kernel is cut down to that first peer, and the traffic then shows where each block has started.
func TestAMDSendsUseAllSevenLinksAtOnce(t *testing.T) {
	const blocks, bytes = 7, 7 * 8 << 10
	amd := emulateAMD(t, func(o *emulator.Options) {
		o.MachineCode, o.RewriteOnly = nil, "copies.cu"
		o.Rewrite = rewriter(t, "transfer.cuh", "make_copies(comm, state.copies[side ^ 1], queues + 1)", "make_copies(comm, state.copies[side ^ 1], 2)")
	})
	w := newSpreadWorld(t, 8)
	w.each(t, func(m *member) (err error) {
		var group shoal.Group
		for peer := range m.Size() {
			if peer != m.Rank() {
				err = errors.Join(err, m.Send(background, m.take(bytes), peer, shoal.InGroup(&group)),
					m.Recv(background, m.take(bytes), peer, shoal.InGroup(&group)))
			}
		}
		return errors.Join(err, group.Run(background))
	})
	for from := range 8 {
		for to := range 8 {
			if stored := amd.Traffic(from, to).Stored; from != to && stored/(bytes/blocks) != 1 {
				t.Errorf("GPU %d has stored %d bytes on GPU %d, want one block's %d and its flags", from, stored, to, bytes/blocks)
			}
		}
	}
}

func TestHIPRuntimeWithoutAGPU(t *testing.T) {
	rocm := os.Getenv("SHOAL_TEST_ROCM")
	if rocm == "" || realGPU() {
		t.Skip("needs SHOAL_TEST_ROCM, and a machine without a GPU")
	}
	p := gpuSeeker.start(t, nil, "ROCM_PATH="+rocm)
	message := hear[string](p)
	p.finish()
	if strings.Count(message, "no AMD GPU") != 1 || strings.Contains(message, "NVIDIA") || strings.Contains(message, "\n") {
		t.Errorf("want one line about AMD's GPUs, got %q", message)
	}
}
