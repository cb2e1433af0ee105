package test

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/shoal/shoal"
)

// launchedJob is what a real launcher starts. Its ranks get it in a variable.
type launchedJob struct {
	Number       int // from 0, among the jobs that run at once
	Size         int
	RankVariable string // where the launcher puts the rank

	// Ranks sign in to the folder Gate and wait for Crowd names, because launchers start at their own pace.
	Gate  string
	Crowd int
}

const launchedJobVariable = "SHOAL_TEST_JOB"

var launchedRank = defineRole("launched rank", func() error {
	var job launchedJob
	if err := json.Unmarshal([]byte(os.Getenv(launchedJobVariable)), &job); err != nil {
		return err
	}
	rank, err := strconv.Atoi(os.Getenv(job.RankVariable))
	if err != nil {
		return fmt.Errorf("%s: %w", job.RankVariable, err)
	}
	if err := job.passGate(rank); err != nil {
		return err
	}
	comm, err := shoal.Init(background)
	if err != nil {
		return err
	}
	if comm.Rank() != rank || comm.Size() != job.Size {
		return fmt.Errorf("rank %d of %d joined as %d of %d", rank, job.Size, comm.Rank(), comm.Size())
	}
	if err := errors.Join(job.checkCollectives(comm), comm.Close()); err != nil {
		return err
	}
	fmt.Println(job.success(rank))
	return nil
})

func (j launchedJob) success(rank int) string {
	return fmt.Sprintf("rank %d of job %d is right", rank, j.Number)
}

// passGate lets the first job's rank 0 and the second job's other ranks through first. If jobs could
// meet, these would make up a whole one.
func (j launchedJob) passGate(rank int) error {
	if err := os.WriteFile(filepath.Join(j.Gate, fmt.Sprint(j.Number, "-", rank)), nil, 0o600); err != nil {
		return err
	}
	for deadline := time.Now().Add(processPatience); time.Now().Before(deadline); time.Sleep(10 * time.Millisecond) {
		if names, _ := os.ReadDir(j.Gate); len(names) == j.Crowd {
			if (rank == 0) != (j.Number == 0) {
				time.Sleep(200 * time.Millisecond)
			}
			return nil
		}
	}
	return errors.New("some ranks never started")
}

// checkCollectives uses values that tell the job, the rank and the position.
func (j launchedJob) checkCollectives(comm *shoal.Comm) error {
	value := func(rank, i int) int64 { return int64(j.Number)<<40 + int64(rank)<<32 + int64(i) }
	sum := func(i int) (total int64) {
		for rank := range j.Size {
			total += value(rank, i)
		}
		return total
	}
	me, last := comm.Rank(), j.Size-1
	for _, part := range []int{1, 100_003} {
		src, dst := make([]int64, part*j.Size), make([]int64, part*j.Size)
		for i := range src {
			src[i] = value(me, i)
		}
		in, out := shoal.Slice(src), shoal.Slice(dst)
		var errs []error
		check := func(name string, err error, got []int64, want func(i int) int64) {
			for i := 0; err == nil && i < len(got); i++ {
				if got[i] != want(i) {
					err = fmt.Errorf("element %d is %#x, want %#x", i, got[i], want(i))
				}
			}
			if err != nil {
				errs = append(errs, fmt.Errorf("%s on rank %d: %w", name, me, err))
			}
		}
		check("all-reduce", comm.AllReduce(background, out, in, shoal.Sum), dst, sum)
		check("broadcast", comm.Broadcast(background, out, in, last), dst,
			func(i int) int64 { return value(last, i) })
		check("all-gather", comm.AllGather(background, out, in.Sub(0, part)), dst,
			func(i int) int64 { return value(i/part, i%part) })
		check("reduce-scatter", comm.ReduceScatter(background, out.Sub(0, part), in, shoal.Sum), dst[:part],
			func(i int) int64 { return sum(me*part + i) })
		check("all-to-all", comm.AllToAll(background, out, in), dst,
			func(i int) int64 { return value(i/part, me*part+i%part) })
		if len(errs) > 0 {
			return errors.Join(errs...)
		}
	}
	return comm.Barrier(background)
}

// wantRightJobs runs jobs of one size at once. Each is a launcher's command, less the program, for each
// of its machines.
func wantRightJobs(t *testing.T, size int, rankVariable string, jobs ...[]*exec.Cmd) {
	t.Helper()
	self, err := os.Executable()
	must(t, err)
	gate := t.TempDir()
	var running sync.WaitGroup
	for number, commands := range jobs {
		job := launchedJob{Number: number, Size: size, RankVariable: rankVariable, Gate: gate, Crowd: size * len(jobs)}
		running.Go(func() { job.run(t, self, commands) })
	}
	running.Wait()
}

func (j launchedJob) run(t *testing.T, program string, commands []*exec.Cmd) {
	description, _ := json.Marshal(j)
	outputs, errs := make([][]byte, len(commands)), make([]error, len(commands))
	var running sync.WaitGroup
	for i, cmd := range commands {
		cmd.Args = append(cmd.Args, program)
		cmd.Env = append(cmd.Env, roleVariable+"="+string(launchedRank), launchedJobVariable+"="+string(description))
		running.Go(func() { outputs[i], errs[i] = cmd.CombinedOutput() })
	}
	running.Wait()
	output := string(slices.Concat(outputs...))
	for rank := range j.Size {
		if strings.Count(output, j.success(rank)) != 1 {
			errs = append(errs, fmt.Errorf("want %q once", j.success(rank)))
		}
	}
	if err := errors.Join(errs...); err != nil {
		t.Errorf("%v:\n%v\n%s", commands, err, output)
	}
}

// wantOneBench checks that each shoal bench that a launcher starts is one rank, and starts none itself.
func wantOneBench(t *testing.T, size int, launcher *exec.Cmd) {
	t.Helper()
	program := filepath.Join(t.TempDir(), "shoal")
	outputOf(t, exec.Command("go", "build", "-o", program, "../cmd/shoal"))
	launcher.Args = append(launcher.Args, program, "bench", "--json", "--maxbytes=1M", "--stepfactor=8")
	output := outputOf(t, launcher)
	var report struct {
		Ranks, Wrong int
		Checked      bool
		Results      []struct{}
	}
	err := json.Unmarshal(output, &report)
	if err != nil || report.Ranks != size || !report.Checked || report.Wrong != 0 || len(report.Results) == 0 {
		t.Errorf("want one right report of %d ranks (%v):\n%s", size, err, output)
	}
}
