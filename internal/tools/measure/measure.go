// Package measure times every algorithm and protocol on the ranks of a job.
package measure

import (
	"context"
	"errors"
	"slices"

	"github.com/shoal/shoal"
	"github.com/shoal/shoal/internal/algo"
	"github.com/shoal/shoal/internal/bootstrap"
	"github.com/shoal/shoal/internal/config"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/reduce"
	"github.com/shoal/shoal/internal/tools/bench"
	"github.com/shoal/shoal/internal/tools/curves"
	"github.com/shoal/shoal/internal/tune/rules"
)

// Options describes what to time.
type Options struct {
	Type                           reduce.Type
	MinBytes, MaxBytes, StepFactor int
	Rounds                         int
	OnGPU, Touch                   bool
	// Automatic adds the library's own selection as the candidate curves.Default.
	Automatic bool
}

// Session is one rank of a measurement. All ranks make the same calls on theirs, and get the same results.
type Session struct {
	Options
	settings *config.Config
	comm     *shoal.Comm
	nodes    int
	gpu      *bench.GPU // nil on the host
	device   bench.Device
	memory   bench.Buffers
}

// Join makes this process a rank of the job that its launcher started.
func Join(ctx context.Context, options Options, rank int) (_ *Session, err error) {
	s := &Session{Options: options, device: bench.Host{}}
	if s.settings, err = config.Load(); err != nil {
		return nil, err
	}
	joining := []shoal.CommOption{shoal.DefaultCompression(shoal.CompressOff)} // a compressed call has no choice
	if options.OnGPU {
		if s.gpu, err = bench.OpenGPU(rank); err != nil {
			return nil, err
		}
		s.device, joining = s.gpu, append(joining, shoal.OnGPU(s.gpu.Ordinal))
	}
	if s.comm, err = shoal.Init(ctx, joining...); err != nil {
		return nil, err
	}
	if s.nodes, err = countNodes(ctx, s.settings); err != nil {
		return nil, errors.Join(err, s.Close())
	}
	if s.memory, err = bench.AllocBuffers(s.MaxBytes, s.device.Alloc); err != nil {
		return nil, errors.Join(err, s.Close())
	}
	return s, nil
}

// Close leaves the job and frees the buffers.
func (s *Session) Close() error {
	err := s.comm.Close()
	if s.gpu != nil {
		err = errors.Join(err, s.gpu.Close())
	}
	return err
}

// Workloads returns the sizes that are timed, without those below an element for each rank.
func (o *Options) Workloads(c plan.Collective, ranks int) (all []bench.Workload) {
	w := bench.Workload{Collective: c, Type: o.Type, Op: reduce.Sum, Ranks: ranks}
	for bytes := max(1, o.MinBytes); ; bytes *= o.StepFactor {
		if sized := w.Sized(min(bytes, o.MaxBytes)); sized.Count > 0 {
			all = append(all, sized)
		}
		if bytes >= o.MaxBytes {
			return slices.Compact(all)
		}
	}
}

// Steps is how often Run calls progress: for each size before, in and after the rounds.
func (o *Options) Steps(c plan.Collective, ranks int) int {
	return len(o.Workloads(c, ranks)) * (o.Rounds + 2)
}

// Run times a collective.
func (s *Session) Run(ctx context.Context, c plan.Collective, progress func()) (set curves.Set, err error) {
	set = curves.Set{Collective: c, Ranks: s.comm.Size(), Nodes: s.nodes, Device: rules.CPU}
	if s.OnGPU {
		set.Device = rules.GPU
	}
	var races []*race
	for _, w := range s.Workloads(c, set.Ranks) {
		r, err := s.newRace(ctx, w)
		if err != nil {
			return set, err
		}
		races, set.Sizes, set.Usual = append(races, r), append(set.Sizes, w.Bytes()), append(set.Usual, r.usual)
		progress()
	}
	// Rounds come outermost, so that a slow spell of the machine costs a size one sample and not all.
	for round := range s.Rounds {
		for _, r := range races {
			if err := r.runRound(ctx, round); err != nil {
				return set, err
			}
			progress()
		}
	}
	for at, r := range races {
		if err := r.settle(ctx); err != nil {
			return set, err
		}
		if progress(); r.noisy() {
			set.Noisy = append(set.Noisy, set.Sizes[at])
		}
		for i, time := range r.estimates() {
			choice := r.entrants[i].choice
			j := slices.IndexFunc(set.Curves, func(c curves.Curve) bool { return c.Choice == choice })
			if j < 0 {
				j, set.Curves = len(set.Curves), append(set.Curves, curves.Curve{Choice: choice, Microseconds: make([]float64, len(races))})
			}
			set.Curves[j].Microseconds[at] = time
		}
	}
	return set, nil
}

// countNodes returns the number of hosts. It joins the ranks afresh, since a communicator does not say where they are.
func countNodes(ctx context.Context, settings *config.Config) (int, error) {
	group, err := bootstrap.FromLauncher(ctx, settings)
	if err != nil {
		return 0, err
	}
	hosts := map[int]bool{}
	for _, peer := range group.Peers() {
		hosts[peer.Host] = true
	}
	_, err = group.AllGather(ctx, nil) // so that no rank leaves while another is still joining
	return len(hosts), errors.Join(err, group.Close(nil))
}

// candidates returns what the settings would let a rule choose.
func (s *Session) candidates(c plan.Collective) (all []rules.Choice) {
	for a := plan.AnyAlgorithm + 1; a < plan.NumAlgorithms; a++ {
		unordered := s.settings.Deterministic && algo.Reorders(c, a)
		for p := plan.AnyProtocol + 1; p < plan.NumProtocols; p++ {
			if !unordered && s.settings.Algorithms.Allows(c, a) && s.settings.Protocols.Allows(c, p) {
				all = append(all, rules.Choice{Algorithm: rules.Algorithm(a), Protocol: p})
			}
		}
	}
	return all
}
