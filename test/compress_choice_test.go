package test

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/shoal/shoal"
	"github.com/shoal/shoal/internal/plan"
)

// chosen returns how a float32 call is compressed, whose larger buffer has that many bytes.
func chosen(m *member, collective plan.Collective, bytes int, options ...shoal.Option) (shoal.Compression, error) {
	var choice shoal.Choice
	m.used = 0
	call, _ := squeeze{Collective: collective, Type: shoal.Float32, Count: bytes / 4 / max(collective.Parts(m.Size())), Sigma: 1}.stage(m)
	err := call(append(options, shoal.Explain(&choice))...)
	return choice.Compression, err
}

func (w *world) wantCompression(t *testing.T, want shoal.Compression, collective plan.Collective, bytes int, options ...shoal.Option) {
	t.Helper()
	w.each(t, func(m *member) error {
		got, err := chosen(m, collective, bytes, options[:len(options):len(options)]...)
		if err == nil && got != want {
			err = fmt.Errorf("%v of %d bytes got %v, want %v", collective, bytes, got, want)
		}
		return err
	})
}

func TestSettingsChooseCompression(t *testing.T) {
	const fp8, integer, threshold = shoal.CompressFP8, shoal.CompressInt8, 4096
	for variables, want := range map[string][4]shoal.Compression{
		"":                            {},
		"RCCL_LOW_PRECISION_ENABLE=1": {fp8, fp8, fp8, fp8},
		"RCCL_LOW_PRECISION_ENABLE=1 SHOAL_LOW_PRECISION=off":                             {},
		"RCCL_LOW_PRECISION_ENABLE_ALLREDUCE=1 RCCL_LOW_PRECISION_ENABLE_ALLTOALL=1":      {fp8, 0, 0, fp8},
		"RCCL_LOW_PRECISION_ENABLE_REDUCESCATTER=1 RCCL_LOW_PRECISION_ENABLE_ALLGATHER=1": {0, fp8, fp8, 0},
		"SHOAL_LOW_PRECISION=INT8": {integer, integer, integer, integer},
	} {
		t.Run(variables, func(t *testing.T) {
			for variable := range strings.FieldsSeq(variables + " SHOAL_LOW_PRECISION_MIN_BYTES=4K") {
				name, value, _ := strings.Cut(variable, "=")
				t.Setenv(name, value)
			}
			w := newWorld(t, onHost, 2)
			for i, collective := range compressibleCollectives {
				w.wantCompression(t, want[i], collective, threshold)
				w.wantCompression(t, 0, collective, threshold-8)
				w.wantCompression(t, 0, collective, threshold, shoal.WithCompression(shoal.CompressOff))
				w.wantCompression(t, integer, collective, 8, shoal.WithCompression(integer))
			}
		})
	}
}

// hostWorld is for communicators that a test has made itself.
func hostWorld(t *testing.T, comms []*shoal.Comm) *world {
	w := &world{engine: onHost}
	t.Cleanup(func() { must(t, w.close()) })
	for _, comm := range comms {
		m, err := newMember(comm, onHost, 0, 1<<20)
		must(t, err)
		w.ranks = append(w.ranks, m)
	}
	return w
}

func TestCommunicatorsPassTheirCompressionOn(t *testing.T) {
	t.Setenv("SHOAL_LOW_PRECISION", "fp8")
	comms, err := shoal.Local(background, 2, shoal.DefaultCompression(shoal.CompressInt8))
	must(t, err)
	children, data := make([]*shoal.Comm, 2), [2][]float32{make([]float32, 4<<20), make([]float32, 4<<20)}
	hostWorld(t, comms).each(t, func(m *member) (err error) {
		children[m.Rank()], err = m.Split(background, 0, 0)
		return err
	})
	hostWorld(t, children).each(t, func(m *member) error {
		var at, below shoal.Choice
		b := shoal.Slice(data[m.Rank()])
		err := errors.Join(m.AllReduce(background, b, b, shoal.Sum, shoal.Explain(&at)),
			m.AllReduce(background, b.Sub(1, b.Len()), b.Sub(1, b.Len()), shoal.Sum, shoal.Explain(&below)))
		if at.Compression != shoal.CompressInt8 || below.Compression != 0 {
			err = errors.Join(err, fmt.Errorf("got %v at 16 MiB, and %v below", at, below))
		}
		return err
	})
}

func TestOtherCallsStayExact(t *testing.T) {
	t.Setenv("SHOAL_LOW_PRECISION", "fp8")
	t.Setenv("SHOAL_LOW_PRECISION_MIN_BYTES", "0")
	newWorld(t, onHost, 1).wantCompression(t, 0, plan.AllReduce, 4096)
	w := newWorld(t, onHost, 2)
	for _, tr := range []trial{
		{Collective: plan.AllReduce, Type: shoal.Float32, Op: shoal.Max},
		{Collective: plan.AllReduce, Type: shoal.BFloat16, Op: shoal.Min},
		{Collective: plan.ReduceScatter, Type: shoal.Float16, Op: shoal.Prod},
		{Collective: plan.AllReduce, Type: shoal.Float64},
		{Collective: plan.AllGather, Type: shoal.Int32},
		{Collective: plan.AllReduce, Type: shoal.Float32, PreMultiply: true},
		{Collective: plan.AllToAll, Type: shoal.Float32, Varying: true},
		{Collective: plan.Broadcast, Type: shoal.Float32},
		{Collective: plan.Reduce, Type: shoal.Float32},
	} {
		tr.Count = 999
		_, err := w.attempt(tr)
		must(t, err)
	}
}

func TestUnknownCompressionIsRefused(t *testing.T) {
	_, joining := shoal.Local(background, 1, shoal.DefaultCompression(9))
	_, calling := chosen(newWorld(t, onHost, 1).ranks[0], plan.AllReduce, 8, shoal.WithCompression(9))
	t.Setenv("SHOAL_LOW_PRECISION_MIN_BYTES", "lots")
	_, setting := shoal.Local(background, 1)
	for err, advice := range map[error]string{joining: "constants", calling: "constants", setting: "16K"} {
		if err == nil || !strings.Contains(err.Error(), advice) {
			t.Errorf("got %v, want a mention of %q", err, advice)
		}
	}
}

func TestAutoCompressesOnlyOverTheNetwork(t *testing.T) {
	auto := shoal.WithCompression(shoal.CompressAuto)
	bothEngines(t, func(t *testing.T, e engine) {
		near := newWorld(t, e, 2)
		near.wantCompression(t, 0, plan.AllReduce, 128<<10, auto)
		must(t, near.close())
		useNet(t, "tcp")
		t.Setenv("SHOAL_P2P_DISABLE", "1")
		far := newWorld(t, e, 2)
		far.wantCompression(t, shoal.CompressFP8, plan.AllReduce, 128<<10, auto)
		far.wantCompression(t, 0, plan.AllReduce, 1<<10, auto)
	})
}
