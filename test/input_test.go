package test

import (
	"context"
	"errors"
	"testing"

	"github.com/shoal/shoal"
	"github.com/shoal/shoal/internal/device/cuda"
	"github.com/shoal/shoal/internal/plan"
)

func TestBadArgumentsSayWhatToChange(t *testing.T) {
	bothEngines(t, func(t *testing.T, e engine) {
		w := newWorld(t, e, 2)
		m, ctx := w.ranks[0], background
		a, b := m.take(64).As(shoal.Float32), m.take(64).As(shoal.Float32)
		ints := func(values ...int) shoal.Buffer { return shoal.Slice(values) }
		good := shoal.Layout{Counts: ints(2, 2), Offsets: ints(0, 2)}
		var group shoal.Group
		var nilContext context.Context
		for advice, err := range map[string]error{
			"give them the same length":        m.AllReduce(ctx, a, b.Sub(0, 15), shoal.Sum),
			"give them the same type":          m.AllReduce(ctx, a, b.As(shoal.Int32), shoal.Sum),
			"pass the same buffer twice":       m.AllReduce(ctx, a.Sub(0, 8), a.Sub(1, 9), shoal.Sum),
			"this rank's part of the dest":     m.AllGather(ctx, a, a.Sub(8, 16)),
			"this rank's part of the source":   m.ReduceScatter(ctx, a.Sub(4, 12), a, shoal.Sum),
			"as long as the source times":      m.AllGather(ctx, a, b),
			"as long as the destination times": m.Scatter(ctx, a, b, 0),
			"a multiple of the number":         m.AllToAll(ctx, a.Sub(0, 7), b.Sub(0, 7)),
			"ranks run from 0 to 1":            m.Broadcast(ctx, a, a, 2),
			"names rank -1":                    m.Send(ctx, a, -1),
			"on integers And":                  m.AllReduce(ctx, a, b, shoal.Xor),
			"op(99) does not apply":            m.AllReduce(ctx, a, b, 99),
			".As(shoal.BFloat16)":              m.AllReduce(ctx, a, shoal.Slice(make([]uint16, 16)), shoal.Sum),
			"keep Sub within the length":       m.AllReduce(ctx, a.Sub(3, 99), b, shoal.Sum),
			"give As a type":                   m.Send(ctx, a.Sub(0, 3).As(shoal.Float64), 1),
			"give Device an address":           m.Recv(ctx, shoal.Device(0, shoal.Int8, 5), 1),
			"this package's constants":         m.AllReduce(ctx, a, b, shoal.Sum, shoal.WithAlgorithm(77)),
			"with Sum only":                    m.AllReduce(ctx, a, b, shoal.Max, shoal.PreMultiply(shoal.Slice([]float32{2}))),
			"pass one float32":                 m.AllReduce(ctx, a, b, shoal.Sum, shoal.PreMultiply(shoal.Slice([]float64{2}))),
			"pass the address of a variable":   m.Barrier(ctx, shoal.Async(nil)),
			"pass Sub(0, 0) of a buffer":       m.AllToAll(ctx, shoal.Buffer{}, shoal.Buffer{}),
			"the context is nil":               m.Free(nilContext, a),
			"pass context.Background()":        m.Barrier(nilContext),
			"one for each of the 2 ranks":      m.AllGatherV(ctx, a, b, []int{16}),
			"the counts add up to 17":          m.AllGatherV(ctx, a, b.Sub(0, 8), []int{8, 9}),
			"the count for rank 1 is -1":       m.ReduceScatterV(ctx, a, b, shoal.Sum, []int{16, -1}),
			"one int64 for each":               m.AllToAllV(ctx, a, b, good, shoal.Layout{}),
			"a count of 9 at offset 8":         m.AllToAllV(ctx, a, b, good, shoal.Layout{Counts: ints(2, 9), Offsets: ints(0, 8)}),
			"give each rank its own range":     m.AllToAllV(ctx, a, b, shoal.Layout{Counts: ints(2, 2), Offsets: ints(1, 0)}, good),
			"sends itself 3 elements":          m.AllToAllV(ctx, a, b, good, shoal.Layout{Counts: ints(3, 2), Offsets: ints(0, 3)}),
			"AllToAllV overlap":                m.AllToAllV(ctx, a, a, good, good),
			// The group's good call is dropped with its bad one.
			"names rank 5": func() error {
				_, _ = m.Barrier(ctx, shoal.InGroup(&group)), m.Recv(ctx, a, 5, shoal.InGroup(&group))
				return group.Run(ctx)
			}(),
		} {
			wantText(t, err, advice)
			if !errors.Is(err, shoal.ErrInvalid) {
				t.Errorf("%q is not ErrInvalid", err)
			}
		}
		host := shoal.Slice(make([]float32, 16))
		if e == onGPU {
			wantText(t, m.AllReduce(ctx, a, host, shoal.Sum), "put both in the same")
			wantText(t, m.Send(ctx, a, 0), "in one group")
		} else {
			wantText(t, m.Send(ctx, shoal.Device(4096, shoal.Int8, 5), 1), "make it with OnGPU")
		}
		wantText(t, m.AllReduce(ctx, host, host, shoal.Sum, shoal.OnStream(0)), "use Async for host memory")
		cancelled, cancel := context.WithCancel(ctx)
		cancel()
		if err := m.AllReduce(cancelled, a, b, shoal.Sum); !errors.Is(err, context.Canceled) {
			t.Errorf("a call under a cancelled context gave %v", err)
		}

		// One rank's bad argument to a collective step of setting up fails all ranks, and none waits.
		for _, err := range w.try(func(m *member) error {
			_, err := m.Alloc(ctx, shoal.Float32, 1-2*m.Rank())
			return err
		}) {
			if wantText(t, err, "cannot allocate -1 elements"); !errors.Is(err, shoal.ErrInvalid) {
				t.Errorf("%q is not ErrInvalid", err)
			}
		}
		for _, err := range w.try(func(m *member) error { return m.Register(ctx, host) }) {
			wantText(t, err, "get it from Alloc")
		}
		w.run(t, trial{Collective: plan.AllReduce, Type: shoal.Float32, Count: 100}) // nothing was lost
	})
}

func TestBadCountsOnTheDeviceFailAllRanks(t *testing.T) {
	w := newWorld(t, onGPU, 2)
	for _, err := range w.try(func(m *member) error {
		layout := shoal.Layout{Counts: m.place(shoal.Int64, bytesOf(4, 4+5*m.Rank())), Offsets: m.place(shoal.Int64, bytesOf(0, 8))}
		if err := m.AllToAllV(background, m.take(16), m.take(16), layout, layout); err != nil {
			return err
		}
		return m.Barrier(background)
	}) {
		wantText(t, err, "rank 1 (", "a count of 9 at offset 8", "16 elements")
	}
}

func TestClosedCommunicator(t *testing.T) {
	bothEngines(t, func(t *testing.T, e engine) {
		m := newWorld(t, e, 1).ranks[0]
		b := m.take(4)
		must(t, errors.Join(m.Close(), m.Close()))
		m.Abort()
		_, allocErr := m.Alloc(background, shoal.Int8, 1)
		_, splitErr := m.Split(background, 0, 0)
		for _, err := range []error{m.AllReduce(background, b, b, shoal.Sum), m.Barrier(background), m.Err(), allocErr, splitErr} {
			if !errors.Is(err, shoal.ErrClosed) {
				t.Errorf("got %v, want ErrClosed", err)
			}
		}
	})
	var none *shoal.Comm
	wantText(t, none.Barrier(background), "make one with Init")
}

func TestBadCommunicators(t *testing.T) {
	_, err := shoal.Local(background, 0)
	wantText(t, err, "at least one")
	_, err = shoal.Join(background, shoal.ID{}, 2, 2)
	wantText(t, err, "no rank 2 among 2")
	_, err = shoal.Join(background, shoal.ID{}, 0, 2)
	wantText(t, err, "not an ID")

	must(t, installGPU())
	_, err = shoal.Local(background, 2, shoal.OnGPU(0, 99))
	wantText(t, err, "rank 1", "no GPU 99")
	_, err = shoal.Local(background, 9, shoal.OnGPU(0))
	wantText(t, err, "more than 8 ranks share")

	t.Setenv("NCCL_PROTO", "fast")
	_, err = shoal.Local(background, 2)
	wantText(t, err, "NCCL_PROTO", "fast")
}

var gpuSeeker = defineRole("gpu-seeker", func() error {
	_, err := shoal.Local(background, 2, shoal.OnGPU(0))
	say(err.Error())
	return nil
})

func TestMissingDriverOrCompiler(t *testing.T) {
	if _, err := cuda.Open(); err != nil && realGPU() {
		t.Skip("hipRTC comes with AMD's runtime")
	}
	p := gpuSeeker.start(t, nil, "SHOAL_NVRTC=/nowhere/libnvrtc.so", "SHOAL_CACHE_DIR="+t.TempDir())
	got := errors.New(hear[string](p))
	p.finish()
	if realGPU() {
		wantText(t, got, "NVRTC", "/nowhere")
	} else {
		wantText(t, got, "no GPU", "install")
	}
}
