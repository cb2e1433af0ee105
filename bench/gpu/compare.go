package main

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/shoal/shoal/bench/internal/contest"
	"github.com/shoal/shoal/internal/tools/bench"
	"github.com/shoal/shoal/internal/tools/launch"
)

// ncclVariable passes the path of NCCL's library to the ranks.
const ncclVariable = "BENCH_NCCL"

// match is the referee's side of one job, whose ranks hold a communicator of each library.
type match struct {
	*settings
	team      *contest.Team
	workloads []bench.Workload
	entered   []int         // the contenders that got their buffers
	sent      map[int]int64 // by workload, the most bytes that one of Shoal's ranks sends in a call
	result    result
}

// residentBlocks is the most that each rank can have of NCCL's blocks, which take a multiprocessor each.
func residentBlocks(ranks int) int { return min(64, 128/ranks) }

// environment lets NCCL share a GPU, with as many blocks as leave all ranks resident at once. Shoal would take that
// limit too, and is kept to its default. Variables that are set already stay.
func environment(ranks int) (env []string, blocks string) {
	for _, setting := range []string{
		"NCCL_MULTI_RANK_GPU_ENABLE=1", "NCCL_NVLS_ENABLE=0", "NCCL_SOCKET_IFNAME=lo", "NCCL_RAS_ENABLE=0",
		"NCCL_IB_DISABLE=1", fmt.Sprint("NCCL_MAX_CTAS=", residentBlocks(ranks)), "SHOAL_MAX_BLOCKS=0",
	} {
		name, value, _ := strings.Cut(setting, "=")
		if given := os.Getenv(name); given != "" {
			value = given
		}
		if env = append(env, name+"="+value); name == "NCCL_MAX_CTAS" {
			blocks = value
		}
	}
	return env, blocks
}

// startMatch returns once Shoal's ranks have joined. They all have their context before any begins to.
func startMatch(ctx context.Context, s *settings, ranks int, join verb, moreEnv ...string) (*match, error) {
	command, err := contest.Self()
	if err != nil {
		return nil, err
	}
	if s.hosts != "" { // NCCL reads only the environment that the process started with
		command = append([]string{"sh", "-c", `NCCL_HOSTID=host$RANK exec "$@"`, "sh"}, command...)
	}
	env, blocks := environment(ranks)
	job := launch.Job{Ranks: ranks, Command: command, Env: slices.Concat(env, moreEnv, []string{ncclVariable + "=" + s.nccl}), Prefix: true}
	team, err := contest.Start(ctx, "job", ranks, job)
	if err != nil {
		return nil, err
	}
	m := &match{settings: s, team: team, workloads: s.Workloads(ranks), sent: map[int]int64{}}
	joined, err := m.ask(request{Verb: join})
	if err != nil {
		team.Close()
		return nil, fmt.Errorf("join Shoal: %w", err)
	}
	m.result = result{Ranks: ranks, GPU: unix.ByteSliceToString(joined.Text[:]), NCCLBlocks: blocks, ShoalJoin: joined.Microseconds / 1e3}
	return m, nil
}

// fillKernelCache runs a job that only joins, so that the timed joins compile nothing.
func fillKernelCache(ctx context.Context, s *settings) error {
	ctx, cancel := s.Limit(ctx)
	defer cancel()
	m, err := startMatch(ctx, s, slices.Min(s.Ranks), verbJoinShoal)
	if err == nil {
		m.team.Close()
	}
	return err
}

// ask returns rank 0's reply, with the outcome and the largest number of all ranks.
func (m *match) ask(r request) (total reply, err error) {
	replies, err := contest.Ask[reply](m.team, contest.Same(r))
	for _, rank := range slices.Backward(replies) {
		total.Add(rank.Outcome)
		total.Number, total.Text = max(total.Number, rank.Number), rank.Text
	}
	return total, err
}

// compare returns what it has measured, even with an error.
func compare(ctx context.Context, s *settings, ranks int) (result, error) {
	ctx, cancel := s.Limit(ctx)
	defer cancel()
	m, err := startMatch(ctx, s, ranks, verbJoinShoal)
	if err != nil {
		return result{}, err
	}
	defer m.team.Close()
	steps := []func() error{m.joinNCCL, m.joinAsNCCL, m.allocate, m.measureCopy, m.measureHostCopies}
	// Eager comes first: once NCCL has been captured, its eager calls do extra work.
	for _, mode := range s.modes {
		steps = append(steps, func() error { return m.measure(mode) })
	}
	err = bench.Sequence(append(steps, m.measureScratch)...)()
	return m.result, err
}

func (m *match) joinNCCL() error {
	if !m.usesNCCL() {
		return nil
	}
	id, err := m.ask(request{Verb: verbMakeID})
	if err != nil {
		return fmt.Errorf("load NCCL: %w", err)
	}
	joined, err := m.ask(request{Verb: verbJoinNCCL, ID: id.Text})
	if err != nil {
		return fmt.Errorf("join NCCL: %w", err)
	}
	m.result.NCCLJoin = joined.Microseconds / 1e3
	m.result.NCCLVersion = fmt.Sprintf("%d.%d.%d", joined.Number/10000, joined.Number/100%100, joined.Number%100)
	return nil
}

func (m *match) joinAsNCCL() error {
	if !slices.Contains(m.contenders, shoalAsNCCL) {
		return nil
	}
	id, err := m.ask(request{Verb: verbMakeID, AsNCCL: true})
	if err == nil {
		_, err = m.ask(request{Verb: verbJoinNCCL, ID: id.Text, AsNCCL: true})
	}
	if err != nil {
		return fmt.Errorf("join Shoal through %s: %w", m.shoalNCCL, err)
	}
	return nil
}

func (m *match) allocate() error {
	for i, name := range m.contenders {
		answer, err := m.ask(request{Verb: verbAllocate, Target: target{Contender: int64(i)}})
		if err != nil {
			return fmt.Errorf("allocate for %s: %w", name, err)
		}
		if answer.Number == 0 {
			m.entered = append(m.entered, i)
		} else {
			m.result.LeftOut = append(m.result.LeftOut, name)
		}
	}
	if len(m.entered) == 0 {
		return fmt.Errorf("%s got no buffers", strings.Join(m.result.LeftOut, " and "))
	}
	return nil
}

func (m *match) measureCopy() error {
	copied, err := m.ask(request{Verb: verbCopy})
	if err != nil {
		return fmt.Errorf("time a copy: %w", err)
	}
	m.result.CopyRate = 2 * float64(m.workloads[largest(m.workloads)].Bytes()) / copied.Microseconds / 1e3
	return nil
}

func (m *match) measureScratch() error {
	scratch, err := m.ask(request{Verb: verbScratch})
	m.result.ScratchBytes = scratch.Number
	return err
}

// prepare readies a contender's batches, and returns the step that checks their results.
func (m *match) prepare(series *contest.Series, contender int, mode string) (check func() error, err error) {
	var checks []func() error
	for i, w := range m.workloads {
		point, prepared, check, err := m.preparePoint(target{int64(contender), int64(i), mode == "graph"}, series.Name+", "+mode, w.Bytes())
		if err != nil {
			return nil, err
		}
		transports, kernel, _ := strings.Cut(unix.ByteSliceToString(prepared.Text[:]), "\n")
		m.result.Transports, m.sent[i] = cmp.Or(transports, m.result.Transports), prepared.Number
		point.Plan = strings.TrimSpace(prepared.Plan() + " " + kernel)
		series.Points, checks = append(series.Points, point), append(checks, check)
	}
	return bench.Sequence(checks...), nil
}

// preparePoint is prepare for one target, whose name is for errors.
func (m *match) preparePoint(t target, name string, bytes int) (point *contest.Point, prepared reply, check func() error, err error) {
	ask := func(v verb) (reply, error) {
		answer, err := m.ask(request{Verb: v, Target: t})
		if err != nil {
			err = fmt.Errorf("%s, %s: %w", name, bench.FormatSize(bytes), err)
		}
		return answer, err
	}
	point = &contest.Point{Bytes: bytes, Batch: func() (float64, error) {
		timed, err := ask(verbTime)
		return timed.Microseconds, err
	}}
	prepared, err = ask(verbPrepare)
	return point, prepared, func() error {
		checked, err := ask(verbCheck)
		point.Wrong = checked.Wrong
		return err
	}, err
}

func (m *match) measure(mode string) error {
	table := &contest.Table{Title: m.Title(m.result.Ranks) + ", " + mode}
	if m.puts != "" {
		table.Title += ", as puts and waits, " + m.puts
	}
	var checks []func() error
	for _, contender := range m.entered {
		series := &contest.Series{Name: m.contenders[contender]}
		check, err := m.prepare(series, contender, mode)
		if err != nil {
			return err
		}
		table.Series, checks = append(table.Series, series), append(checks, check)
	}
	if err := table.Alternate(m.Rounds); err != nil {
		return err
	}
	if err := bench.Sequence(checks...)(); err != nil {
		return err
	}
	table.Compare(shoalOrdinary, ncclOrdinary, ncclOrdinary, ncclAllocated)
	table.Compare(shoalLibrary, ncclWindow, ncclWindow)
	table.Compare(shoalAsNCCL, ncclWindow, ncclWindow)
	if m.puts == "" {
		table.Compare(shoalLibrary, "nccl-best", ncclOrdinary, ncclAllocated, ncclRegistered, ncclWindow)
	}
	m.result.add(mode, table, m.workloads)
	return nil
}
