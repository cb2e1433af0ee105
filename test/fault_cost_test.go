package test

import (
	"flag"
	"fmt"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"testing"
	"time"

	"github.com/shoal/shoal"
)

// nice -n -20 go test ./test -run ChecksCost -cost -v
var measureCost = flag.Bool("cost", false, "let TestChecksCost time a build without checks; needs two idle cores")

// timeSums gives the nanoseconds of an all-reduce of Count elements. Its batches are so short that most are
// not interrupted.
var timeSums = defineAct("time sums", func(a *actor, c cue) error {
	const batches, calls = 101, 100
	a.used = 0
	dst, src := a.fill(c.Count, 0).As(shoal.Float32), a.fill(c.Count, 0).As(shoal.Float32)
	if err := a.Barrier(a.ctx); err != nil {
		return err
	}
	times := make([]float64, batches)
	for batch := range times {
		start := time.Now()
		for range calls {
			if err := a.AllReduce(a.ctx, dst, src, shoal.Sum); err != nil {
				return err
			}
		}
		times[batch] = float64(time.Since(start)) / calls
	}
	a.figure = median(times)
	return nil
})

func median(values []float64) float64 { return slices.Sorted(slices.Values(values))[len(values)/2] }

// The build tag shoal_unchecked removes signatures, the flight recorder with its clock, the sticky error and the monitor's
// watch. The two builds take turns of a few milliseconds, so that both meet the same conditions, and do so in many
// jobs, because a job's speed depends on where its memory happens to lie.
func TestChecksCost(t *testing.T) {
	if !*measureCost || runtime.NumCPU() < 2 {
		t.Skip("needs -cost and two cores")
	}
	const jobs, turns = 101, 5
	var programs [2]string
	for i, tags := range []string{"", "shoal_unchecked"} {
		programs[i] = filepath.Join(t.TempDir(), "ranks")
		outputOf(t, exec.Command("go", "test", "-c", "-tags", tags, "-o", programs[i]))
	}
	for _, bytes := range []int{8, 1024} {
		var checked, unchecked, ratios []float64
		for range jobs {
			times := timeInTurns(t, programs, turns, cue{Act: timeSums, Count: bytes / 4})
			checked, unchecked, ratios = append(checked, times[0]), append(unchecked, times[1]), append(ratios, times[0]/times[1])
		}
		slices.Sort(ratios)
		t.Logf("%d bytes: %.0f ns with checks, %.0f ns without; they cost %+.1f%% (quartiles %+.1f%% and %+.1f%%)", bytes,
			median(checked), median(unchecked), 100*median(ratios)-100, 100*ratios[jobs/4]-100, 100*ratios[3*jobs/4]-100)
		if bytes == 1024 && median(ratios) > 1.05 {
			t.Error("that is more than 5%")
		}
	}
}

// timeInTurns returns each program's median.
func timeInTurns(t *testing.T, programs [2]string, turns int, q cue) (medians [2]float64) {
	var casts [2]*cast
	for i, program := range programs {
		casts[i] = &cast{t: t}
		for rank, place := range jobEnvironments(2) {
			p := actorRole.startCommand(t, []string{"taskset", "-c", fmt.Sprint(rank), program}, place...)
			defer p.kill()
			casts[i].processes = append(casts[i].processes, p)
		}
		casts[i].succeed(cue{Act: join, Name: string(onHost)})
	}
	var times [2][]float64
	for range turns {
		for i, c := range casts {
			times[i] = append(times[i], c.succeed(q)[0].Figure)
		}
	}
	return [2]float64{median(times[0]), median(times[1])}
}
