package test

import (
	"bytes"
	"errors"
	"fmt"
	"math/bits"
	"math/rand/v2"
	"os"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/shoal/shoal"
	"github.com/shoal/shoal/internal/net/verbs/softroce"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/reduce"
)

// eachNet makes every rank of the test's worlds a host of its own, on loopback.
func eachNet(t *testing.T, test func(t *testing.T)) {
	nets := []string{"tcp", "ucx"}
	if softroce.Inside() {
		nets = []string{"verbs"}
	}
	for _, net := range nets {
		t.Run(net, func(t *testing.T) {
			useNet(t, net)
			test(t)
		})
	}
}

func useNet(t *testing.T, net string) {
	for name, value := range map[string]string{
		"NCCL_NET": net, "NCCL_SHM_DISABLE": "1", "SHOAL_SOCKET_IFNAME": "=lo", "SHOAL_UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo",
	} {
		t.Setenv(name, value)
	}
	comms, err := shoal.Local(background, 2)
	if err != nil && strings.Contains(err.Error(), "cannot load UCX") {
		t.Skip(err)
	}
	must(t, err)
	must(t, errors.Join(comms[0].Close(), comms[1].Close()))
}

// playEverything is one rank's side of every collective, algorithm and protocol, and of the default choices.
func playEverything(m *member) error {
	rng := rand.New(rand.NewPCG(5, 6))
	trials := slices.Collect(combinations)
	for i := range trials {
		trials[i].Type = shoal.Type(rng.IntN(int(reduce.NumTypes)))
		trials[i] = complete(rng, trials[i], m.Size(), 1<<20)
	}
	for _, c := range collectives {
		// Integers, whose sums are the same in whatever order is chosen.
		trials = append(trials, complete(rng, trial{Collective: c, Type: shoal.Int32}, m.Size(), 1<<20))
		inParts, outParts := c.Parts(m.Size())
		for _, a := range algorithms {
			if plan.Applies(c, plan.Algorithm(a)) { // long enough to go round every link's slots
				trials = append(trials, trial{Collective: c, Algorithm: a, Type: shoal.Int64, Count: 330_007 / max(inParts, outParts), InPlace: 0b10})
			}
		}
	}
	for _, tr := range trials {
		m.used = 0
		if err := m.play(tr); err != nil {
			return err
		}
	}
	return errors.Join(passRound(m), checkWindows(m))
}

// passRound sends to the next rank and receives from the one before.
func passRound(m *member) error {
	m.used = 0
	message := func(rank int) []byte { return bytes.Repeat([]byte{byte(rank), 1, 2}, 700_001) }
	previous := (m.Rank() + m.Size() - 1) % m.Size()
	out := m.place(shoal.Uint8, message(m.Rank()))
	in := m.take(out.Len())
	var group shoal.Group
	return errors.Join(m.Send(background, out, (m.Rank()+1)%m.Size(), shoal.InGroup(&group)),
		m.Recv(background, in, previous, shoal.InGroup(&group)), group.Run(background), sameBytes(m.read(in), message(previous)))
}

func TestNetworkCarriesEverything(t *testing.T) {
	eachNet(t, func(t *testing.T) { newWorld(t, onHost, 3).each(t, playEverything) })
}

// sumWildly checks default sums against the model that one host's are checked against, bit for bit.
func sumWildly(m *member) error {
	for i, count := range []int{3, 5000, 60_000} {
		for _, c := range []plan.Collective{plan.AllReduce, plan.Reduce, plan.ReduceScatter} {
			m.used = 0
			inParts, _ := c.Parts(m.Size())
			tr := trial{Collective: c, Type: []shoal.Type{shoal.BFloat16, shoal.Float32}[i%2], Count: 1 + count/inParts, Seed: uint64(i)}
			if err := m.play(tr); err != nil {
				return err
			}
		}
	}
	return nil
}

func TestNetworkKeepsDeterministicBits(t *testing.T) {
	t.Setenv("SHOAL_DETERMINISTIC", "1")
	newWorld(t, onHost, 5).each(t, sumWildly)
	eachNet(t, func(t *testing.T) { newWorld(t, onHost, 5).each(t, sumWildly) })
	t.Run("too many for direct access by default", func(t *testing.T) {
		useNet(t, "tcp")
		newWorld(t, onHost, 12).each(t, sumWildly)
	})
}

func descriptorCount(t *testing.T) int {
	entries, err := os.ReadDir("/proc/self/fd")
	must(t, err)
	return len(entries)
}

func TestNetworkOf256Hosts(t *testing.T) {
	const size = 256
	var limit syscall.Rlimit
	if must(t, syscall.Getrlimit(syscall.RLIMIT_NOFILE, &limit)); raceDetector || limit.Cur < 64*size {
		t.Skip("needs full speed, and ulimit -n of 16384")
	}
	useNet(t, "tcp")
	start := time.Now()
	w := newWorldWith(t, onHost, size, 1<<20)
	if took := time.Since(start); took > 5*time.Second {
		t.Errorf("joining took %v", took)
	} else {
		t.Logf("joined in %v", took)
	}
	before := descriptorCount(t)
	w.each(t, func(m *member) error {
		err := m.Barrier(background)
		for _, b := range []shoal.Buffer{m.take(8).As(shoal.Int32), m.take(256 << 10).As(shoal.Int32)} {
			err = errors.Join(err, m.AllReduce(background, b, b, shoal.Sum), m.Broadcast(background, b, b, 0))
		}
		return err
	})
	for _, a := range []shoal.Algorithm{shoal.Ring, shoal.Tree} {
		w.run(t, trial{Collective: plan.AllReduce, Algorithm: a, Type: shoal.Int32, Count: 1000})
	}
	logN := bits.Len(size)
	for rank, m := range w.ranks {
		stats := m.Stats()
		peers := len(slices.DeleteFunc(stats.BytesSent, func(sent uint64) bool { return sent == 0 }))
		if peers > 2*logN || stats.ScratchBytes > 64<<20 {
			t.Fatalf("rank %d sent to %d ranks, and may hold %d bytes", rank, peers, stats.ScratchBytes)
		}
	}
	// The monitors' questions come and go meanwhile.
	if sockets := (descriptorCount(t) - before) / size; sockets > 3*logN {
		t.Errorf("the calls took %d sockets a rank", sockets)
	} else {
		t.Logf("the calls took %d sockets a rank", sockets)
	}
}

func TestNetworkAllocatesNothing(t *testing.T) {
	if raceDetector {
		t.Skip("the race detector makes pools forget")
	}
	eachNet(t, func(t *testing.T) {
		const runs = 100
		newWorld(t, onHost, 2).each(t, func(m *member) error {
			small, large := m.take(8).As(shoal.Float32), m.take(1<<20).As(shoal.Float32)
			step := func() {
				must(t, m.AllReduce(background, small, small, shoal.Sum))
				must(t, m.AllReduce(background, large, large, shoal.Sum, shoal.WithAlgorithm(shoal.Ring)))
				must(t, m.Broadcast(background, large, large, 1))
			}
			step()
			if m.Rank() == 1 {
				for range runs + 1 { // AllocsPerRun warms up once, and counts both ranks
					step()
				}
			} else if allocations := testing.AllocsPerRun(runs, step); allocations > 0 {
				return fmt.Errorf("%v allocations a step", allocations)
			}
			return nil
		})
	})
}

func TestNetworkLeaksNothing(t *testing.T) {
	eachNet(t, func(t *testing.T) {
		defer goleak.VerifyNone(t, goleak.IgnoreCurrent())
		runtime.GC()
		before := descriptorCount(t)
		for cycle := range 20 {
			w := newWorldWith(t, onHost, 3, 1<<20)
			w.run(t, trial{Collective: collectives[cycle%len(collectives)], Type: shoal.Int32, Count: 10_000})
			if cycle%3 == 0 {
				w.ranks[1].Abort()
			}
			must(t, w.close())
		}
		if after := descriptorCount(t); after > before {
			t.Errorf("%d descriptors became %d", before, after)
		}
	})
}
