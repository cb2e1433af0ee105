package drivertest

import (
	"strings"

	"github.com/shoal/shoal/internal/device/driver"
)

func testLoad(r *Rig) {
	tripling := Module(r)
	tripling.Defines, tripling.Kernels = []string{"SCALE=3"}, []string{"convert", "add"}
	kernels, err := r.Device.Load([]driver.Module{tripling, Module(r)}, r.subject.Options)
	r.must(err)
	if kernels[1][0] != r.add {
		r.Error("a module was loaded twice")
	}
	p := r.zeroed(4*words, 0)
	r.launch(kernels[0][1], 2, 0, p, p, words/4, 5)
	r.expectWords(p, 15, 0)

	tripling.Kernels = []string{"absent"}
	for culprit, module := range map[string]driver.Module{
		"absent":     tripling,
		"undeclared": SourceModule(r, "int number = undeclared;"),
	} {
		if _, err := r.Device.Load([]driver.Module{module}, r.subject.Options); err == nil || !strings.Contains(err.Error(), culprit) {
			r.Errorf("got %v, want an error that names %q", err, culprit)
		}
	}
}

// testCooperation launches more blocks than fit the device at once.
func testCooperation(r *Rig) {
	info := r.Device.Info()
	blocks := 5 * info.Processors
	got := make([]uint64, blocks*info.Threads)
	p := r.zeroed(8*len(got), 0)
	r.launch(r.cooperate, blocks, 0, p)
	r.must(r.Device.Download(asBytes(got), p, 0))
	for i, result := range got {
		thread := i % info.Threads
		if want := uint64(i - thread + info.Threads - 1 - thread); result != want {
			r.Fatalf("thread %d reports %#x, want %#x", i, result, want)
		}
	}
}

func testHostHandshake(r *Rig) {
	const rounds = 20
	stream, flags := r.newStream(true), r.newHandshakeFlags()
	r.launch(r.handshake, 1, stream, flags.device, flags.device+8, rounds)
	for round := uint64(1); round <= rounds; round++ {
		r.eventually("the kernel answers", func() bool { return flags.fromKernel.Load() == round })
		flags.fromHost.Store(round)
	}
	r.must(r.Device.Synchronize(stream))
}

func testConcurrentKernels(r *Rig) {
	if round := r.Exchange(1, 2, 50); round != 0 {
		r.Errorf("wrong data in round %d", round)
	}
}

// Exchange has pairs of ranks, each on its own stream, swap data by all three protocols, with one
// launch per round. It returns a round in which a rank got wrong data, or zero.
func (r *Rig) Exchange(pairs, blocks, rounds int) uint64 {
	r.Helper()
	const inboxBytes = 6*512*16 + 128
	streams, inboxes := make([]driver.Stream, 2*pairs), make([]driver.Ptr, 2*pairs)
	for rank := range streams {
		streams[rank] = r.newStream(true)
		inboxes[rank] = r.zeroedFrom(r.Device.AllocScratch, blocks*inboxBytes, streams[rank])
	}
	mistakes := r.zeroed(8, streams[0])
	for round := range rounds {
		for rank, stream := range streams {
			r.launch(r.exchange, blocks, stream, inboxes[rank], inboxes[rank^1], mistakes, uintptr(round+1))
		}
	}
	got := make([]uint64, 1)
	for _, stream := range streams {
		r.must(r.Device.Download(asBytes(got), mistakes, stream))
	}
	return got[0]
}
