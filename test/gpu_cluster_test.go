package test

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strconv"
	"sync"
	"testing"

	"github.com/shoal/shoal"
	"github.com/shoal/shoal/internal/oracle"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/reduce"
)

func init() {
	exercises["full-width"], exercises["two-shot"] = keepFullWidth, playTwoShotAcrossHosts
	exercises["coded"], exercises["many"] = squeezeAsTheHostDoes, playAmongMany
	exercises["split"] = splitAcrossHosts
}

// gpusOfHost is how many emulated GPUs a host has, one for each rank. With zero, its ranks share the first GPU.
func gpusOfHost() int {
	count, _ := strconv.Atoi(os.Getenv("SHOAL_TEST_GPUS"))
	return count
}

// exerciseCluster gives each rank an emulated GPU of its own.
func exerciseCluster(t *testing.T, exercise string, hosts, each int) {
	if realGPU() {
		t.Skip("only the emulator has these machines")
	}
	t.Setenv("SHOAL_TEST_GPUS", strconv.Itoa(each))
	exerciseHosts(t, exercise, slices.Repeat([]int{each}, hosts), onGPU)
}

// scripts holds a function for each trial that writes it once for all ranks of a process.
var scripts sync.Map

// playAs checks the kernel and the transports too. An empty kernel stands for any.
func (m *member) playAs(tr trial, kernel string) error {
	var choice shoal.Choice
	m.used = 0
	write, _ := scripts.LoadOrStore(tr, sync.OnceValue(func() *script { return tr.write(m.Size()) }))
	s := write.(func() *script)()
	st := s.stage(m)
	err := errors.Join(s.prepare(m, st)(shoal.Explain(&choice)), st.verify(m))
	if err != nil || kernel != "" && (choice.Kernel != kernel || choice.Transports != "fabric+network") {
		return fmt.Errorf("%+v ran as %+v, and should as %q: %w", tr, choice, kernel, err)
	}
	return nil
}

// onHostMemory returns the same rank, for calls that its host engine runs.
func (m *member) onHostMemory() *member {
	return &member{Comm: m.Comm, memory: shoal.Slice(make([]uint8, m.memory.Len()))}
}

func keepFullWidth(m *member) error {
	const blocksOnOneHost = 16 // one for each multiprocessor
	for direct := range uint64(2) {
		for _, tr := range []trial{
			{Collective: plan.AllReduce, Type: shoal.Int32, Count: 1_600_000, InPlace: 1<<16 - 1},
			{Collective: plan.AllGather, Algorithm: shoal.Ring, Type: shoal.Int32, Count: 999},
			{Collective: plan.ReduceScatter, Algorithm: shoal.Ring, Type: shoal.Int32, Count: 999},
		} {
			if err := m.wantDirect(direct, func() error { return m.playAs(tr, "two-shot") }); err != nil {
				return err
			}
		}
		if blocks := emulated.TakeWidestLaunch(m.Rank() % 8); blocks != blocksOnOneHost {
			return fmt.Errorf("the long all-reduce had %d blocks, want %d", blocks, blocksOnOneHost)
		}
		if _, err := m.register(m.memory); err != nil {
			return err
		}
	}
	for peer, sent := range m.Stats().BytesSent {
		if onRailOrHost := peer%8 == m.Rank()%8 || peer/8 == m.Rank()/8; (sent > 0) != (onRailOrHost && peer != m.Rank()) {
			return fmt.Errorf("%d bytes went to rank %d", sent, peer)
		}
	}
	return nil
}

func TestTwoHostsOfEightKeepTheirDirectKernels(t *testing.T) { exerciseCluster(t, "full-width", 2, 8) }

// playTwoShotAcrossHosts has calls of no data, of one short slice, and of several passes with grouped slices. It makes
// them again when only the first host has registered its memory.
func playTwoShotAcrossHosts(m *member) error {
	rng, onFirstHost := rand.New(rand.NewPCG(1, 13)), m.Rank() < 2
	for registered := range 2 {
		for _, tr := range []trial{
			{Collective: plan.AllReduce, Algorithm: shoal.Ring}, {Collective: plan.AllReduce, Algorithm: shoal.Tree},
			{Collective: plan.AllGather, Algorithm: shoal.Ring}, {Collective: plan.ReduceScatter, Algorithm: shoal.Ring},
		} {
			for _, bytes := range []int{0, 1100, 3_300_000} {
				tr.Type = []shoal.Type{shoal.Float32, shoal.BFloat16, shoal.Int64}[rng.IntN(3)]
				tr.Count, tr.Seed, tr.InPlace = bytes/tr.Type.Size()/max(tr.Collective.Parts(m.Size())), rng.Uint64(), rng.Uint64()
				if tr.Misaligned, tr.Op = 0, shoal.Sum; bytes < 1<<20 {
					tr.Misaligned, tr.Op = rng.Uint64()&rng.Uint64(), []shoal.Op{shoal.Avg, shoal.Max}[rng.IntN(2)]
				}
				direct := uint64(0)
				if onFirstHost && bytes > 0 {
					direct = uint64(registered)
				}
				before := m.Stats().DirectCalls
				if err := m.playAs(tr, "two-shot"); err != nil {
					return err
				}
				if got := m.Stats().DirectCalls - before; got != direct && bytes > 0 {
					return fmt.Errorf("%+v: %d direct calls, want %d", tr, got, direct)
				}
			}
			if err := addAsThePlanDoes(m, tr.Algorithm); err != nil {
				return err
			}
		}
		if onFirstHost {
			if _, err := m.register(m.memory); err != nil {
				return err
			}
		}
		if err := m.Barrier(background); err != nil {
			return err
		}
	}
	return replayGraphs(m, 3)
}

// addAsThePlanDoes has terms whose sum depends on their order. The host engine interprets the plan.
func addAsThePlanDoes(m *member, algorithm shoal.Algorithm) error {
	terms, results := oracle.Wild(rand.New(rand.NewPCG(2, uint64(m.Rank()))), reduce.BFloat16, 3001), [2][]byte{}
	for i, on := range []*member{m, m.onHostMemory()} {
		on.used = 0
		b := on.place(shoal.BFloat16, terms)
		if err := on.AllReduce(background, b, b, shoal.Sum, shoal.WithAlgorithm(algorithm)); err != nil {
			return err
		}
		results[i] = on.read(b)
	}
	return sameBytes(results[0], results[1])
}

func TestTwoShotAcrossHosts(t *testing.T) {
	t.Setenv("SHOAL_MAX_BLOCKS", "4")
	t.Run("2 of 2", func(t *testing.T) { exerciseHosts(t, "two-shot", []int{2, 2}, onGPU) })
	t.Run("5 of 2", func(t *testing.T) { exerciseCluster(t, "two-shot", 5, 2) })
}

// squeezeAsTheHostDoes holds the kernel to the host engine's bits, and to the bytes that it sends to other hosts.
func squeezeAsTheHostDoes(m *member) error {
	rng, host := rand.New(rand.NewPCG(1, 14)), m.onHostMemory()
	for _, c := range []plan.Collective{plan.AllReduce, plan.ReduceScatter, plan.AllGather} {
		for _, most := range []int{40, 3000, 3000, 100_000} {
			if err := drawSqueeze(rng, c, most).compareEngines(m, host); err != nil {
				return err
			}
		}
	}
	return nil
}

// compareEngines takes one rank with GPU memory and with host memory.
func (s squeeze) compareEngines(m, host *member) error {
	var results [2][]byte
	var sent [2]int
	for i, on := range []*member{m, host} {
		on.used = 0
		call, dst := s.stage(on)
		var choice shoal.Choice
		before := sentAway(on)
		err := call(shoal.WithCompression(s.Compression), shoal.Explain(&choice))
		if err != nil || choice.Algorithm != shoal.Rail || choice.Compression != s.Compression || on == m && choice.Kernel != "quantised" {
			return fmt.Errorf("%+v ran as %+v: %w", s, choice, err)
		}
		results[i], sent[i] = on.read(dst), sentAway(on)-before
	}
	if err := sameBytes(results[0], results[1]); err != nil || sent[0] != sent[1] {
		return fmt.Errorf("%+v: the GPU sent %d bytes away, and the host %d: %w", s, sent[0], sent[1], err)
	}
	return nil
}

func TestGPUsCompressBetweenHostsAsHostsDo(t *testing.T) {
	t.Setenv("SHOAL_MAX_BLOCKS", "4")
	t.Run("2 of 2", func(t *testing.T) { exerciseHosts(t, "coded", []int{2, 2}, onGPU) })
	t.Run("uneven", func(t *testing.T) { exerciseHosts(t, "coded", []int{3, 2, 3}, onGPU) })
}

// playAmongMany runs every collective as Shoal chooses, and then what has more peers than a block's table holds.
func playAmongMany(m *member) error {
	// The all-reduce has data for every rail of both trees.
	trials := []trial{{Collective: plan.Gather, Algorithm: shoal.DDAFlat, Count: 3}, {Collective: plan.AllReduce, Count: 999}}
	for _, c := range collectives {
		trials = append(trials, trial{Collective: c, Count: 1})
	}
	if m.Size() < 100 { // these take a hop for every host, or connect every pair
		trials = append(trials, trial{Collective: plan.AllReduce, Algorithm: shoal.Ring, Count: 999}, trial{Collective: plan.AllGather, Count: 3, Varying: true},
			trial{Collective: plan.AllToAll, Count: 3, Varying: true}, trial{Collective: plan.AllToAll, Count: 2, Varying: true, LayoutOnDevice: true})
	}
	for i, tr := range trials {
		tr.Type, tr.Root, tr.Seed = shoal.Int32, m.Size()-2, uint64(i)
		if err := m.playAs(tr, ""); err != nil {
			return err
		}
	}

	// The last rank swaps letters with all others in one group, and each of those with the ranks nine away too.
	m.used = 0
	var group shoal.Group
	var err error
	last, inboxes := m.Size()-1, map[int]shoal.Buffer{}
	for peer := range m.Size() {
		if apart := max(peer-m.Rank(), m.Rank()-peer); apart == 9 || apart > 0 && max(peer, m.Rank()) == last {
			inboxes[peer] = m.take(99)
			err = errors.Join(err, m.Recv(background, inboxes[peer], peer, shoal.InGroup(&group)),
				m.Send(background, m.place(shoal.Uint8, letter(m.Rank(), peer, 0, 99)), peer, shoal.InGroup(&group)))
		}
	}
	err = errors.Join(err, group.Run(background))
	for peer, inbox := range inboxes {
		err = errors.Join(err, sameBytes(m.read(inbox), letter(peer, m.Rank(), 0, 99)))
	}
	if err != nil || m.Size() >= 100 {
		return errors.Join(err, m.Barrier(background))
	}
	return blameTheLastRank(m)
}

func TestMoreGPURanksThanABlockHasPeers(t *testing.T) {
	// The emulator runs every thread on one processor.
	t.Setenv("SHOAL_MAX_BLOCKS", "2")
	t.Setenv("GOMAXPROCS", "1")
	t.Setenv("SHOAL_TIMEOUT", hostsPatience.String())
	t.Run("9 of 8", func(t *testing.T) { exerciseCluster(t, "many", 9, 8) })
	t.Run("32 of 8", func(t *testing.T) { exerciseCluster(t, "many", 32, 8) })
}

// Every algorithm and type, graphs, and a mismatch, where the hosts are even and so have the two-shot kernel.
func TestGPUsOnEvenHosts(t *testing.T) {
	runOnHosts(t, []map[int]engine{{0: onGPU, 1: onGPU}, {2: onGPU, 3: onGPU}}, "SHOAL_TEST_GRAPHS=1")
}

// splitAcrossHosts makes groups with one rank on each host, with uneven hosts, and with ranks dealt to the hosts in turn.
func splitAcrossHosts(m *member) error {
	rank := m.Rank()
	for _, by := range []struct{ colour, key int }{{rank % 4, rank}, {rank % 3, rank}, {0, rank % 4}} {
		comm, err := m.Split(background, by.colour, by.key)
		if err != nil {
			return err
		}
		part := *m
		part.Comm = comm
		for _, c := range collectives {
			// The seed keeps the scripts of groups with different sizes apart.
			err = errors.Join(err, part.playAs(trial{Collective: c, Type: shoal.Int32, Count: 999, Root: 1, Seed: uint64(comm.Size())}, ""))
		}
		if err := errors.Join(err, comm.Barrier(background), comm.Close()); err != nil {
			return fmt.Errorf("split by %+v: %w", by, err)
		}
	}
	return nil
}

func TestGPUsSplitAcrossHosts(t *testing.T) {
	t.Setenv("SHOAL_MAX_BLOCKS", "4")
	exerciseCluster(t, "split", 3, 4)
}
