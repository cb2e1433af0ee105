package test

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/shoal/shoal"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/reduce"
)

// hostOrders gives a process, which stands for a host, its ranks.
type hostOrders struct {
	ID      shoal.ID
	Size    int
	Engines map[int]engine // by rank
}

var hostOfRanks = defineRole("host-of-ranks", func() error {
	orders, _ := listen[hostOrders]()
	if err := installGPU(); err != nil {
		return err
	}
	type joined struct {
		*member
		err error
	}
	arrivals := make(chan joined)
	for rank, e := range orders.Engines {
		go func() {
			var options []shoal.CommOption
			ordinal := rank % max(1, gpusOfHost())
			if e == onGPU {
				options = append(options, shoal.OnGPU(ordinal))
			}
			comm, err := shoal.Join(background, orders.ID, rank, orders.Size, options...)
			var m *member
			if err == nil {
				m, err = newMember(comm, e, ordinal, defaultMemory)
			}
			arrivals <- joined{m, err}
		}()
	}
	w := &world{}
	for range orders.Engines {
		arrival := <-arrivals
		if arrival.err != nil {
			return arrival.err
		}
		w.ranks = append(w.ranks, arrival.member)
	}
	exercise := exercises[os.Getenv("SHOAL_TEST_EXERCISE")]
	if exercise == nil {
		exercise = func(m *member) error { return exerciseFarPeers(m, os.Getenv("SHOAL_TEST_GRAPHS") != "") }
	}
	err := errors.Join(w.try(exercise)...)
	return errors.Join(err, w.close())
})

// exerciseFarPeers ends with a mismatch, and so with a communicator that has failed.
func exerciseFarPeers(m *member, graphs bool) error {
	rng := rand.New(rand.NewPCG(7, 8))
	for tr := range combinations {
		m.used, tr.Type = 0, shoal.Type(rng.IntN(int(reduce.NumTypes)))
		if tr.Protocol == shoal.LL128 {
			tr.Algorithm = 0
		}
		if tr.Algorithm == 0 && tr.Collective.Reduces() { // the choice may be a ring, whose order differs
			tr.Type = shoal.Int32
		}
		if err := m.play(complete(rng, tr, m.Size(), 2<<20)); err != nil {
			return err
		}
	}

	// With the published MSCCL files, 4 ranks run this from one that uses scratch.
	m.used = 0
	if err := m.play(trial{Collective: plan.AllReduce, Algorithm: shoal.MSCCL, Type: shoal.Int32, Count: 24 * 7001}); err != nil {
		return err
	}

	m.used = 0
	var group shoal.Group
	check, err := postAll(m, &group, []int{300_001, 0, 9})
	if err := errors.Join(err, group.Run(background), check(), m.Barrier(background)); err != nil {
		return err
	}
	ordinary := m.memory
	if m.memory, err = m.Alloc(background, shoal.Uint8, 1<<20); err != nil {
		return err
	}
	m.used = 0
	err = m.play(trial{Collective: plan.AllReduce, Algorithm: shoal.DDATree, Type: shoal.BFloat16, Count: 99_999})
	if err := errors.Join(err, m.Free(background, m.memory)); err != nil {
		return err
	}
	if m.memory = ordinary; graphs {
		if err := errors.Join(replayGraphs(m, 8), replayAcrossSuspension(m)); err != nil {
			return err
		}
	}
	if scratch := m.Stats().ScratchBytes; scratch > 160<<20 {
		return fmt.Errorf("the rank holds %d bytes of scratch", scratch)
	}
	return blameTheLastRank(m)
}

// blameTheLastRank gives that rank a longer buffer.
func blameTheLastRank(m *member) error {
	m.used = 0
	b := m.take(400 + 4*(m.Rank()/(m.Size()-1))).As(shoal.Float32)
	// A faster rank's mistake may already fail the barrier.
	fault, _ := errors.AsType[*shoal.Error](errors.Join(m.Barrier(background), m.AllReduce(background, b, b, shoal.Sum)))
	if fault == nil || !errors.Is(fault, shoal.ErrMismatch) || len(fault.Culprits) != 1 || fault.Culprits[0].Rank != m.Size()-1 {
		return fmt.Errorf("the last rank's longer buffer gave %w", fault)
	}
	return nil
}

// hostsPatience allows for hundreds of ranks on a few busy processors.
const hostsPatience = 5 * time.Minute

func runOnHosts(t *testing.T, hosts []map[int]engine, env ...string) (log string) {
	t.Setenv("SHOAL_SOCKET_IFNAME", "=lo")
	orders := hostOrders{}
	var err error
	orders.ID, err = shoal.NewID()
	must(t, err)
	for _, ranks := range hosts {
		orders.Size += len(ranks)
	}
	var processes []*process
	for i, ranks := range hosts {
		p := hostOfRanks.start(t, nil, append([]string{fmt.Sprint("NCCL_HOSTID=host", i), "CUDA_DEVICE_MAX_CONNECTIONS=16"}, env...)...)
		orders.Engines = ranks
		p.tell(orders)
		processes = append(processes, p)
	}
	for _, p := range processes {
		p.finishWithin(hostsPatience)
		log += p.stderr.String()
	}
	return log
}

func TestGPUsOnTwoHosts(t *testing.T) {
	runOnHosts(t, []map[int]engine{{0: onGPU, 2: onGPU, 3: onGPU}, {1: onGPU, 4: onGPU}}, "SHOAL_TEST_GRAPHS=1")
}

func TestGPUsThroughHostMemory(t *testing.T) {
	runOnHosts(t, []map[int]engine{{0: onGPU, 1: onGPU, 2: onGPU}}, "NCCL_P2P_DISABLE=1", "SHOAL_TEST_GRAPHS=1")
}

func TestGPUsThatShareNoMemory(t *testing.T) {
	runOnHosts(t, []map[int]engine{{0: onGPU, 1: onGPU, 2: onGPU}}, "NCCL_P2P_DISABLE=1", "NCCL_SHM_DISABLE=1", "SHOAL_TEST_GRAPHS=1")
}

func TestCPUAndGPURanksTogether(t *testing.T) {
	runOnHosts(t, []map[int]engine{{0: onHost, 1: onGPU, 2: onHost, 4: onGPU}, {3: onGPU, 5: onHost}})
}

func TestMixedRanksRunMSCCLFiles(t *testing.T) {
	runOnHosts(t, []map[int]engine{{0: onHost, 1: onGPU, 2: onGPU}, {3: onGPU}}, "MSCCL_ALGO_DIR="+sharedMSCCL(t))
}

// With a real GPU and a UCX that has cuda_copy, the slots are in device memory.
func TestGPUsOverUCX(t *testing.T) {
	must(t, installGPU())
	transports := "tcp"
	if realGPU() {
		transports += ",cuda_copy"
	}
	for name, value := range map[string]string{"NCCL_NET": "ucx", "SHOAL_UCX_TLS": transports, "UCX_NET_DEVICES": "lo"} {
		t.Setenv(name, value)
	}
	probe := joiner.startJob(t, 2, "NCCL_SHM_DISABLE=1")
	if failure := hear[string](probe[0]); strings.Contains(failure, "cannot load UCX") {
		t.Skip(failure)
	}
	for name, setting := range map[string]string{"staged": "0", "device memory": "1"} {
		t.Run(name, func(t *testing.T) {
			if setting == "1" && !realGPU() {
				t.Skip("UCX takes only a real GPU's memory")
			}
			runOnHosts(t, []map[int]engine{{0: onGPU}, {1: onGPU}, {2: onHost}}, "SHOAL_UCX_DEVICE_MEMORY="+setting)
		})
	}
}
