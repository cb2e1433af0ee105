package comm

import (
	"context"
	"os"
	"runtime"
	"slices"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/shoal/shoal/internal/agree"
	"github.com/shoal/shoal/internal/algo"
	"github.com/shoal/shoal/internal/bootstrap"
	"github.com/shoal/shoal/internal/engine/host"
	"github.com/shoal/shoal/internal/memory"
	"github.com/shoal/shoal/internal/plan"
)

func (r *Rank) openHost(ctx context.Context, all []introduction) (err error) {
	peers, rank := r.Group.Peers(), r.Group.Rank()
	r.layout = r.chooseLayout(all)
	options := host.Options{
		Rank: rank, Size: len(peers), Monitor: r.Monitor, SliceBytes: r.layout.sliceBytes(), OneHost: r.layout.hosts() == nil,
	}
	r.locateProcessors(all)
	if options.Transport, err = r.openLinks(ctx, options.SliceBytes[plan.Simple]); err != nil {
		return err
	}
	geometry := r.layout.geometry(r.layout.sizes()[r.layout.domains[rank]])
	r.hostScratch = geometry.RankBytes()
	options.AmongKernels = r.mixed && all[rank].Device == nil
	options.SharesCPU, options.Oversubscribed, options.SharedProcess = crowding(peers, all, rank)
	r.Host = host.New(options)
	return nil
}

// hostMachine describes the ranks to the cost model, for calls on host memory. The result is the same on every rank.
func (r *Rank) hostMachine(all []introduction) *algo.Machine {
	hosts, processors := r.layout.hosts(), map[int]bool{}
	for rank := 0; hosts == nil && rank < len(all); rank++ {
		for _, cpu := range all[rank].Processors {
			processors[cpu] = true
		}
	}
	machine := algo.OnHosts(len(all), hosts, hosts == nil && len(all) > len(processors))
	machine.Slots = algo.Slots{Bytes: r.Host.SliceBytes[plan.Simple], ScratchSliceBytes: host.ScratchSliceBytes}
	machine.Adapters = r.adapters(r.links.network)
	return machine
}

// shareMemory is collective, and maps the same zeros in all ranks of a host.
func (r *Rank) shareMemory(ctx context.Context, bytes int) (mapped []byte, failure error) {
	var created *os.File
	if r.hostRanks()[0] == r.Group.Rank() {
		if created, failure = memory.NewShared(bytes); failure == nil {
			defer func() { _ = created.Close() }()
		}
	}
	file, err := r.Group.ShareFile(ctx, created)
	if failure == nil {
		failure = err
	}
	if err == nil {
		mapped, failure = memory.MapShared(file, bytes)
		_ = file.Close() // nothing was written through the descriptor
	}
	if err := agree.Succeeded(ctx, r.Group, failure); err != nil {
		if mapped != nil {
			_ = memory.Unmap(mapped)
		}
		return nil, err
	}
	return mapped, nil
}

func usableProcessors() []int {
	var set unix.CPUSet
	if unix.SchedGetaffinity(0, &set) != nil {
		return nil
	}
	var processors []int
	for cpu := range 8 * int(unsafe.Sizeof(set)) {
		if set.IsSet(cpu) {
			processors = append(processors, cpu)
		}
	}
	return processors
}

// crowding reports with which ranks a rank competes for processors, whether there are too few, and whether
// any of those ranks is a goroutine of its own process.
func crowding(peers []bootstrap.Peer, all []introduction, rank int) (isRival []bool, crowded, sharedProcess bool) {
	rivals, goroutines := 0, 0
	isRival = make([]bool, len(peers))
	for other, peer := range peers {
		overlaps := peer.Hostname == peers[rank].Hostname && slices.ContainsFunc(all[other].Processors, func(cpu int) bool {
			_, found := slices.BinarySearch(all[rank].Processors, cpu)
			return found
		})
		if overlaps {
			rivals++
			isRival[other] = true
		}
		if peer.Process == peers[rank].Process {
			goroutines++
			isRival[other] = true
		}
	}
	return isRival, rivals > len(all[rank].Processors) || goroutines > runtime.GOMAXPROCS(0), goroutines > 1
}
