package rank

import (
	"context"
	"errors"
	"os"
	"runtime"
	"slices"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/shoal/shoal/internal/agree"
	"github.com/shoal/shoal/internal/bootstrap"
	"github.com/shoal/shoal/internal/engine/host"
	"github.com/shoal/shoal/internal/memory"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/transport/shm"
)

// A rank holds at most 64 MiB. With a GPU, most of that is on the device.
const (
	hostBudget       = 60 << 20
	hostBudgetByAGPU = 5 << 20
)

func (r *Rank) openHost(ctx context.Context, all []introduction) (err error) {
	peers, rank := r.Group.Peers(), r.Group.Rank()
	if slices.ContainsFunc(peers, func(peer bootstrap.Peer) bool { return peer.Host != 0 }) {
		return errors.New("the ranks do not all share memory; run them on one host, as one user, in one network namespace")
	}
	budget := hostBudget
	if r.ordinal != NoGPU {
		budget = hostBudgetByAGPU
	}
	geometry := shm.NewGeometry(len(peers), host.Channels, budget)
	if r.segment, err = r.shareMemory(ctx, geometry.Bytes()); err != nil {
		return err
	}
	r.hostScratch = geometry.RankBytes()

	options := host.Options{
		Rank: rank, Size: len(peers), Transport: shm.New(geometry, r.segment, rank), Monitor: r.Monitor, OneHost: true,
	}
	for protocol := plan.LL; protocol <= plan.Simple; protocol++ {
		options.PieceBytes[protocol] = geometry.Capacity(protocol)
	}
	options.Crowded, options.SharedProcess = crowding(peers, all, rank)
	r.Host = host.New(options)
	return nil
}

// shareMemory is collective, and maps the same zeros in all ranks of a host.
func (r *Rank) shareMemory(ctx context.Context, bytes int) (mapped []byte, failure error) {
	peers, rank := r.Group.Peers(), r.Group.Rank()
	var created *os.File
	if slices.IndexFunc(peers, func(peer bootstrap.Peer) bool { return peer.Host == peers[rank].Host }) == rank {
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

// crowding reports whether a rank competes with others for a processor, and whether any of them is a
// goroutine of its own process.
func crowding(peers []bootstrap.Peer, all []introduction, rank int) (crowded, sharedProcess bool) {
	rivals, goroutines := 0, 0
	for other, peer := range peers {
		overlaps := slices.ContainsFunc(all[other].Processors, func(cpu int) bool {
			_, found := slices.BinarySearch(all[rank].Processors, cpu)
			return found
		})
		if peer.Hostname == peers[rank].Hostname && overlaps {
			rivals++
		}
		if peer.Process == peers[rank].Process {
			goroutines++
		}
	}
	return rivals > len(all[rank].Processors) || goroutines > runtime.GOMAXPROCS(0), goroutines > 1
}
