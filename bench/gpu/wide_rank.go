package main

import (
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/shoal/shoal"
	"github.com/shoal/shoal/bench/internal/contest"
	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/dl"
	"github.com/shoal/shoal/internal/tools/bench"
)

// allocators has the kinds of memory, of which neither library is told. All but the first last until the process ends.
var allocators = map[string]func(gpu *bench.GPU, bytes int) (shoal.Buffer, error){
	"malloc": (*bench.GPU).Alloc,
	"vmm": func(gpu *bench.GPU, bytes int) (shoal.Buffer, error) {
		address, err := gpu.Driver.AllocMappable(bytes)
		return shoal.Device(address, shoal.Uint8, bytes), err
	},
	"pool": allocFromPool,
}

func allocFromPool(gpu *bench.GPU, bytes int) (shoal.Buffer, error) {
	cuda, err := dl.Open("libcuda.so.1")
	var alloc dl.Func
	if err == nil {
		err = cuda.Bind(map[string]*dl.Func{"cuMemAllocAsync": &alloc})
	}
	if err != nil {
		return shoal.Buffer{}, err
	}
	frame := dl.NewFrame()
	defer frame.Release()
	if status := int32(frame.Call(alloc, frame.Out(0), uintptr(bytes), gpu.Stream)); status != 0 {
		return shoal.Buffer{}, fmt.Errorf("cuMemAllocAsync gave error %d: try a smaller --largest", status)
	}
	return shoal.Device(frame.Word(0), shoal.Uint8, bytes), gpu.Synchronize()
}

// wideRank answers for the cases of the wide comparison. It sits out those that have too few ranks to include it.
type wideRank struct {
	*rank
	communicators map[communicator]*nccl
	made          []*nccl // the same, in the order in which all ranks made them
	arenas        map[string]bench.Buffers
	checks        map[target]func() (int, error)
}

func serveWide(ctx context.Context, base *rank) error {
	unbind, err := base.gpu.Driver.BindThread()
	if err != nil {
		return err
	}
	defer unbind()
	r := &wideRank{rank: base, communicators: map[communicator]*nccl{}, arenas: map[string]bench.Buffers{}, checks: map[target]func() (int, error){}}
	most := 0
	for _, c := range r.cases {
		most = max(most, c.Buffers*setBytes(c))
	}
	for _, kind := range r.space.Memories {
		if r.arenas[kind], err = bench.AllocBuffers(most, func(bytes int) (shoal.Buffer, error) { return allocators[kind](r.gpu, bytes) }); err != nil {
			return err
		}
	}
	if err := contest.Serve(r.number, func(request request) (reply, error) { return r.answer(ctx, request) }); err != nil {
		return err
	}
	for _, library := range r.made {
		err = errors.Join(err, library.close())
	}
	return errors.Join(err, r.close(ctx))
}

func (r *wideRank) answer(ctx context.Context, request request) (answer reply, err error) {
	t := request.Target
	c := r.communicatorOf(t)
	switch verb := request.Verb; {
	case verb == verbJoinHost, verb == verbTime:
		return r.rank.answer(ctx, request)
	case r.number >= c.ranks:
	case verb == verbMakeID:
		path := r.shoalNCCL
		if isNCCL(c.contender) {
			path = os.Getenv(ncclVariable)
		}
		if r.communicators[c], err = loadNCCL(path, r.gpu); err == nil && r.number == 0 {
			answer.Text, err = r.communicators[c].newID()
		}
	case verb == verbJoinNCCL:
		r.made = append(r.made, r.communicators[c])
		err = r.communicators[c].join(request.ID, r.number, c.ranks, c.maxBlocks)
	case verb == verbPrepare:
		err = r.prepare(t, r.communicators[c])
	case verb == verbCheck:
		var wrong int
		wrong, err = r.checks[t]()
		answer.Wrong = int64(wrong)
	}
	return answer, err
}

// roomFor keeps each call's buffers as aligned as an allocator would, before the case's offset.
func roomFor(c contest.Case, w bench.Workload) int {
	const alignment = 512
	return call.RoundUp(w.Bytes()+c.Offset*w.Type.Size(), alignment)
}

func setBytes(c contest.Case) (bytes int) {
	for _, w := range c.Calls {
		bytes += roomFor(c, w)
	}
	return bytes
}

// bind returns the case's work on one of its sets of buffers, and a trial for each call.
func (r *wideRank) bind(c contest.Case, library *nccl, set int) (work func() error, trials []bench.Trial) {
	var calls []func() error
	arena, at := r.arenas[c.Memory], set*setBytes(c)
	for _, w := range c.Calls {
		start := at + c.Offset*w.Type.Size()
		buffers := w.Place(r.number, bench.Buffers{Dst: arena.Dst.Sub(start, start+w.Bytes()), Src: arena.Src.Sub(start, start+w.Bytes())}, c.InPlace)
		if c.Kind == contest.GroupedSends {
			calls = append(calls, library.sendsOf(w, buffers)...)
		} else {
			calls = append(calls, library.callsOf(w, buffers)...)
		}
		trials = append(trials, bench.Trial{Workload: w, Rank: r.number, Device: r.gpu, Group: []bench.Buffers{buffers}})
		at += roomFor(c, w)
	}
	return library.together(calls), trials
}

// repetitionsOf keeps batches short, but takes each set of buffers.
func (s *settings) repetitionsOf(c contest.Case) int {
	const maxBatchBytes, maxBatchCalls = 512 << 20, 512
	return max(c.Buffers, min(s.calls, max(2, min(maxBatchBytes/c.Bytes(), maxBatchCalls/len(c.Calls)))))
}

func (r *wideRank) prepare(t target, library *nccl) (err error) {
	c := r.cases[t.Workload]
	b := batch{calls: r.repetitionsOf(c), wait: r.gpu.Synchronize}
	works := make([]func() error, b.calls)
	var trials []bench.Trial
	for i := range works {
		if i < c.Buffers {
			works[i], trials = r.bind(c, library, i)
		} else {
			works[i] = works[i%c.Buffers]
		}
	}
	last := works[c.Buffers-1]
	b.warmUp, b.run = bench.Sequence(works[b.calls-max(1, b.calls/4):]...), bench.Sequence(works...)
	r.checks[t] = func() (int, error) { return r.check(trials, bench.Sequence(last, b.wait)) }

	// The first call sets up connections, which a capture should not have to.
	if err := bench.Sequence(last, b.wait)(); err != nil || !t.Graph {
		r.batches[t] = b
		return err
	}
	var whole, one bench.Graph
	if whole, err = r.gpu.Capture(b.run); err == nil {
		one, err = r.gpu.Capture(last)
	}
	b.warmUp, b.run = whole.Replay, whole.Replay
	r.batches[t] = b
	r.checks[t] = func() (int, error) {
		// Only a second replay can show data left over from the first.
		replay := bench.Sequence(one.Replay, b.wait)
		if err := replay(); err != nil {
			return 0, err
		}
		wrong, err := r.check(trials, replay)
		return wrong, errors.Join(err, whole.Destroy(), one.Destroy())
	}
	return err
}

// check loads the inputs of all calls, runs them once, and counts the wrong elements of all.
func (r *wideRank) check(trials []bench.Trial, run func() error) (int, error) {
	if len(trials) == 0 {
		return 0, run()
	}
	var others int
	// Every rank of a case must take the same salt, though they have not all had the same cases.
	salt := uint64(len(trials))<<16 + uint64(trials[0].Count)%(1<<16)
	wrong, err := trials[0].Check(salt, func() (err error) {
		others, err = r.check(trials[1:], run)
		return err
	})
	return wrong + others, err
}
