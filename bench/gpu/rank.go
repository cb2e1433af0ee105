package main

import (
	"context"
	"errors"
	"fmt"
	"math"
	"os"
	"runtime"
	"strings"

	"github.com/shoal/shoal"
	"github.com/shoal/shoal/bench/internal/contest"
	"github.com/shoal/shoal/internal/tools/bench"
)

// callsOf keeps batches of the largest sizes short.
func (s *settings) callsOf(w bench.Workload) int {
	const maxBatchBytes, maxTCPBatchBytes = 4 << 30, 64 << 20
	if s.hosts == overTCP {
		return min(s.calls, max(1, maxTCPBatchBytes/w.Bytes()))
	}
	return min(s.calls, max(2, maxBatchBytes/w.Bytes()))
}

// rank answers the referee for every contender, with one context, one stream and one way of timing.
type rank struct {
	*settings
	number, size int
	workloads    []bench.Workload
	gpu          *bench.GPU
	shoal        bench.Shoal
	nccl, asNCCL *nccl
	window       *shoal.Window // of the outputs of puts

	ordinary bench.Buffers
	memory   map[int64]bench.Buffers // by contender
	batches  map[target]batch
	graphs   []bench.Graph
	salt     uint64
}

// batch is a target, ready to run.
type batch struct {
	trial                   bench.Trial
	calls                   int
	call, warmUp, run, wait func() error
}

func serve(ctx context.Context) error {
	// NCCL keeps its groups per thread, and uses the context that the thread has.
	runtime.LockOSThread()
	s, err := parseSettings()
	if err != nil {
		return err
	}
	place, err := bench.FindPlace(ctx)
	if err != nil {
		return err
	}
	r := &rank{
		settings: s, number: place.Rank, size: place.Size, workloads: s.Workloads(place.Size),
		memory: map[int64]bench.Buffers{}, batches: map[target]batch{},
	}
	if r.gpu, err = bench.OpenGPU(0); err != nil {
		return err
	}
	if s.wide {
		return serveWide(ctx, r)
	}
	if r.ordinary, err = bench.AllocBuffers(r.maxBytes(), r.gpu.Alloc); err != nil {
		return err
	}
	if err := contest.Serve(r.number, func(request request) (reply, error) { return r.answer(ctx, request) }); err != nil {
		return err
	}
	return r.close(ctx)
}

func (r *rank) maxBytes() int { return r.workloads[largest(r.workloads)].Bytes() }

func (r *rank) close(ctx context.Context) (err error) {
	for _, graph := range r.graphs { // first, since NCCL's communicator waits for its graphs
		err = errors.Join(err, graph.Destroy())
	}
	err = errors.Join(err, r.nccl.deregister(), r.asNCCL.deregister())
	if r.shoal.Comm != nil {
		err = errors.Join(err, r.shoal.Comm.Barrier(ctx))
	}
	err = errors.Join(err, r.nccl.close(), r.asNCCL.close())
	if r.shoal.Comm != nil {
		err = errors.Join(err, r.shoal.Comm.Close())
	}
	return errors.Join(err, r.gpu.Close())
}

func (r *rank) answer(ctx context.Context, request request) (answer reply, err error) {
	library, path := &r.nccl, os.Getenv(ncclVariable)
	if request.AsNCCL {
		library, path = &r.asNCCL, r.shoalNCCL
	}
	switch request.Verb {
	case verbJoinShoal:
		copy(answer.Text[:], r.gpu.Driver.Info().Name)
		answer.Microseconds, err = wallTime(func() error { return r.joinShoal(ctx, shoal.OnGPU(r.gpu.Ordinal)) })
	case verbJoinHost:
		copy(answer.Text[:], r.gpu.Driver.Info().Name)
		err = r.joinShoal(ctx)
	case verbMakeID:
		if *library, err = loadNCCL(path, r.gpu); err == nil && r.number == 0 {
			answer.Text, err = (*library).newID()
		}
	case verbJoinNCCL:
		answer.Number = int64((*library).version)
		answer.Microseconds, err = wallTime(func() error { return (*library).join(request.ID, r.number, r.size, 0) })
	case verbAllocate:
		answer.Number, err = r.allocate(ctx, request.Target.Contender)
	case verbPrepare:
		answer, err = r.prepare(ctx, request.Target)
	case verbTime:
		answer.Microseconds, err = r.time(ctx, r.batches[request.Target])
	case verbCheck:
		answer.Wrong, err = r.check(request.Target)
	case verbCopy:
		if r.number == 0 {
			answer.Microseconds, err = r.timeCopy()
		}
	case verbCopyThroughHost:
		if r.number == 0 {
			answer.Microseconds, err = r.timeHostCopies(request.Copies)
		}
	case verbScratch:
		answer.Number = int64(r.shoal.Comm.Stats().ScratchBytes)
	}
	return answer, err
}

func wallTime(work func() error) (float64, error) { return bench.Host{}.Time(work, bench.Sequence()) }

func (r *rank) joinShoal(ctx context.Context, options ...shoal.CommOption) error {
	comm, err := shoal.Init(ctx, options...)
	r.shoal = bench.Shoal{Comm: comm, GPU: r.gpu, Options: bench.Pin(r.Algorithm, r.Protocol)}
	return err
}

func (r *rank) allocate(ctx context.Context, contender int64) (leftOut int64, err error) {
	switch r.contenders[contender] {
	case shoalLibrary:
		r.memory[contender], err = bench.AllocBuffers(r.maxBytes(), func(bytes int) (shoal.Buffer, error) {
			return r.shoal.Comm.Alloc(ctx, shoal.Uint8, bytes)
		})
		if err == nil && r.puts != "" {
			r.window, err = r.shoal.Comm.OpenWindow(ctx, r.memory[contender].Dst)
		}
	case shoalAsNCCL:
		r.memory[contender], err = bench.AllocBuffers(r.maxBytes(), r.asNCCL.allocWindow)
	case ncclAllocated, ncclRegistered, ncclWindow:
		alloc := map[string]func(int) (shoal.Buffer, error){
			ncclAllocated: r.nccl.alloc, ncclRegistered: r.nccl.allocRegistered, ncclWindow: r.nccl.allocWindow,
		}[r.contenders[contender]]
		// Not every version and driver has such memory, and the other contenders need none.
		if r.memory[contender], err = bench.AllocBuffers(r.maxBytes(), alloc); err != nil {
			fmt.Fprintln(os.Stderr, err)
			return 1, nil
		}
	default:
		r.memory[contender] = r.ordinary
	}
	return 0, err
}

// libraryOf also returns one whose calls report how they run, if they can.
func (r *rank) libraryOf(contender string, choice *shoal.Choice) (library, explained bench.Library) {
	through, grouped := r.nccl, r.puts == putsGrouped
	if contender == shoalAsNCCL {
		through = r.asNCCL
	}
	switch inGo := contender == shoalOrdinary || contender == shoalLibrary; {
	case inGo && r.puts == "":
		return r.shoal, r.shoal.Explained(choice)
	case inGo:
		library = shoalPuts{r.shoal, r.window, grouped}
	case r.puts == "":
		library = through
	default:
		library = ncclPuts{through, grouped}
	}
	return library, library
}

func (r *rank) prepare(ctx context.Context, t target) (reply, error) {
	w := r.workloads[t.Workload]
	group := []bench.Buffers{w.Place(r.number, r.memory[t.Contender], false)}
	var choice shoal.Choice
	library, explained := r.libraryOf(r.contenders[t.Contender], &choice)
	var device bench.Device = r.gpu
	if r.puts != "" {
		device = fillsTogether{r.gpu, func() error { return r.shoal.Comm.Barrier(ctx) }}
	}
	b := batch{
		trial: bench.Trial{Workload: w, Rank: r.number, Device: device, Group: group},
		calls: r.callsOf(w),
		call:  library.Bind(ctx, w, group),
		wait:  func() error { return library.Wait(ctx) },
	}
	b.warmUp, b.run = bench.Repeat(max(1, b.calls/4), b.call), bench.Repeat(b.calls, b.call)

	// The first call sets up connections, which a capture should not have to.
	before := r.shoal.Comm.Stats()
	_, err := b.trial.Load(0)
	if err == nil {
		err = bench.Sequence(explained.Bind(ctx, w, group), b.wait)()
	}
	answer, after := reply{Outcome: contest.Chose(choice)}, r.shoal.Comm.Stats()
	for peer, sent := range after.BytesSent {
		answer.Number += int64(sent - before.BytesSent[peer])
	}
	route := strings.TrimSpace(choice.Transports+" "+choice.Network) + "\n" + choice.Kernel
	if after.DirectCalls > before.DirectCalls {
		route += " (registered)"
	}
	copy(answer.Text[:], route)
	if err == nil && t.Graph {
		var graph bench.Graph
		graph, err = r.gpu.Capture(b.run)
		r.graphs, b.warmUp, b.run = append(r.graphs, graph), graph.Replay, graph.Replay
	}
	r.batches[t] = b
	return answer, err
}

// time queues the batch behind untimed calls, which bring the ranks' streams level.
func (r *rank) time(ctx context.Context, b batch) (float64, error) {
	if err := r.shoal.Comm.Barrier(ctx); err != nil {
		return 0, err
	}
	if b.run == nil { // this rank has no part in it
		return 0, nil
	}
	if err := b.warmUp(); err != nil {
		return 0, err
	}
	elapsed, err := r.gpu.Time(b.run, b.wait)
	return elapsed / float64(b.calls), err
}

func (r *rank) check(t target) (int64, error) {
	var replayOn *bench.GPU
	if t.Graph {
		replayOn = r.gpu
	}
	b := r.batches[t]
	r.salt += 2
	wrong, err := b.trial.Verify(r.salt, 1, b.call, b.wait, replayOn)
	return int64(wrong), err
}

func (r *rank) timeCopy() (float64, error) {
	const copies = 8
	src, dst := r.ordinary.Src, r.ordinary.Dst
	if err := r.gpu.Fill(src, r.workloads[0].Pattern(0, 0).Input); err != nil {
		return 0, err
	}
	copyOnce := func() error { return r.gpu.Driver.Copy(dst.Pointer(), src.Pointer(), src.Len(), r.gpu.Stream) }
	elapsed, err := r.timeBest(bench.Repeat(copies, copyOnce))
	return elapsed / copies, err
}

// timeBest takes the best of several batches, so that a floor is not too easy.
func (r *rank) timeBest(batch func() error) (float64, error) {
	const batches = 4
	best := math.Inf(1)
	for range batches {
		elapsed, err := r.gpu.Time(batch, r.gpu.Synchronize)
		if err != nil {
			return 0, err
		}
		best = min(best, elapsed)
	}
	return best, nil
}
