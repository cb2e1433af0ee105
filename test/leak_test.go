package test

import (
	"bytes"
	"cmp"
	"errors"
	"flag"
	"os"
	"runtime"
	"runtime/debug"
	"strconv"
	"testing"
	"time"

	"github.com/shoal/shoal"
)

// holdings is what a process has taken.
type holdings struct{ Goroutines, Descriptors, Mappings, HeapBytes, ResidentBytes int }

func takeStock() holdings {
	runtime.GC()
	debug.FreeOSMemory()
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	maps, _ := os.ReadFile("/proc/self/maps")
	statm, _ := os.ReadFile("/proc/self/statm")
	resident, _ := strconv.Atoi(string(bytes.Fields(statm)[1]))
	return holdings{runtime.NumGoroutine(), openDescriptors(), bytes.Count(maps, []byte("\n")), int(stats.HeapAlloc), resident * os.Getpagesize()}
}

// exceeds allows for what the runtimes keep, which is less than any leak of a page or a mapping a cycle.
func (h holdings) exceeds(before holdings) bool {
	return h.Goroutines > before.Goroutines || h.Descriptors > before.Descriptors || h.HeapBytes > before.HeapBytes+128<<10 ||
		!raceDetector && (h.Mappings > before.Mappings+60 || h.ResidentBytes > before.ResidentBytes+16<<20)
}

// cycle makes, uses and closes a communicator. Some cycles also derive one, and some fail.
func cycle(index int, options ...shoal.CommOption) error {
	comms, err := shoal.Local(background, 2, options...)
	if err != nil {
		return err
	}
	w := &world{ranks: []*member{{Comm: comms[0]}, {Comm: comms[1]}}}
	errs := w.try(func(m *member) error {
		data, err := m.Alloc(background, shoal.Int32, 64)
		if err != nil {
			return err
		}
		if index%16 == 0 {
			child, err := m.Split(background, 0, 0)
			if err = errors.Join(err, child.Close()); err != nil {
				return err
			}
		}
		var handle shoal.Handle
		return errors.Join(m.AllReduce(background, data, data, shoal.Sum, shoal.Async(&handle)), handle.Wait(background))
	})
	if index%4 == 0 {
		comms[0].Abort()
	}
	return errors.Join(errors.Join(errs...), w.close())
}

// leakRole has a process to itself, where nothing else comes and goes.
var leakRole = defineRole("leak", func() error {
	var options []shoal.CommOption
	q, _ := listen[cue]()
	if engine(q.Name) == onGPU {
		if err := installGPU(); err != nil {
			return err
		}
		options = append(options, shoal.OnGPU(0))
	}
	const warmUp = 16
	var before holdings
	for index := range warmUp + q.Count {
		if index == warmUp {
			before = takeStock()
		}
		if err := cycle(index, options...); err != nil {
			return err
		}
		if index%50 == 0 {
			say(nil) // it has not hung
		}
	}
	after := takeStock()
	for tries := 0; after.exceeds(before) && tries < 50; tries, after = tries+1, takeStock() {
		time.Sleep(20 * time.Millisecond) // goroutines that have been told to end may not have run yet
	}
	say([]holdings{before, after})
	return nil
})

var leakCycles = flag.Int("cycles", 0, "how many communicators TestLeaks makes; 0 for 1,000 on the host and 100 on a GPU")

func TestLeaks(t *testing.T) {
	t.Parallel()
	bothEngines(t, func(t *testing.T, e engine) {
		cycles := 1000
		if e == onGPU || raceDetector || testing.Short() {
			cycles = 100
		}
		p := leakRole.start(t, nil, "GOMAXPROCS=2") // the runtime keeps some memory for each processor
		p.tell(cue{Name: string(e), Count: cmp.Or(*leakCycles, cycles)})
		var stock []holdings
		for stock == nil {
			stock = hear[[]holdings](p)
		}
		if t.Logf("from %+v to %+v", stock[0], stock[1]); stock[1].exceeds(stock[0]) {
			t.Error("something has leaked")
		}
	})
}
