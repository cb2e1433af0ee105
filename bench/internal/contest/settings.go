// Package contest is what the comparisons share: a referee that keeps the contenders' ranks alive and
// asleep, wakes them in turn for short batches, and pairs up their times.
package contest

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/spf13/pflag"

	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/reduce"
	"github.com/shoal/shoal/internal/tools/bench"
)

// Settings are the flags of every comparison. Ranks get the referee's command line, and so the same.
type Settings struct {
	Ranks   []int
	Sizes   []string
	Rounds  int
	Timeout time.Duration
	JSON    bool

	Algorithm plan.Algorithm
	Protocol  plan.Protocol
	workload  bench.Workload
	bytes     []int
}

// Parse adds the shared flags to the program's, with the fields' values as defaults, and reads them all.
func (s *Settings) Parse() error {
	pflag.IntSliceVar(&s.Ranks, "ranks", s.Ranks, "numbers of processes")
	pflag.StringSliceVar(&s.Sizes, "sizes", s.Sizes, "sizes of the longer buffer")
	pflag.IntVar(&s.Rounds, "rounds", s.Rounds, "batches per contender and size")
	pflag.DurationVar(&s.Timeout, "timeout", s.Timeout, "limit for the measurements of each number of ranks")
	pflag.BoolVar(&s.JSON, "json", false, "print JSON instead of tables")
	collective := pflag.String("collective", "allreduce", "collective, as in shoal bench")
	datatype := pflag.String("datatype", "float32", "element type")
	algorithm := pflag.String("algo", "auto", "Shoal's algorithm")
	protocol := pflag.String("proto", "auto", "Shoal's protocol")
	pflag.Parse()

	var errs [4]error
	s.workload.Collective, errs[0] = bench.ParseCollective(*collective)
	s.workload.Type, errs[1] = reduce.ParseType(*datatype)
	s.Algorithm, errs[2] = plan.ParseAlgorithm(*algorithm)
	s.Protocol, errs[3] = plan.ParseProtocol(*protocol)
	if err := errors.Join(errs[:]...); err != nil {
		return err
	}
	for _, size := range s.Sizes {
		bytes, err := bench.ParseSize(size)
		if err != nil {
			return err
		}
		s.bytes = append(s.bytes, bytes)
	}
	return s.validate()
}

func (s *Settings) validate() error {
	switch {
	case pflag.NArg() > 0:
		return fmt.Errorf("unexpected %q: there are only flags, and lists take commas", pflag.Arg(0))
	case s.Rounds < 1:
		return errors.New("--rounds must be at least 1")
	}
	for _, ranks := range s.Ranks {
		if ranks < 1 {
			return errors.New("--ranks must be at least 1")
		}
		if len(s.Workloads(ranks)) == 0 {
			return fmt.Errorf("no size holds an element for each of %d ranks: raise --sizes", ranks)
		}
	}
	return nil
}

// Workloads returns a sum, or a move from rank 0, for each size that holds any elements.
func (s *Settings) Workloads(ranks int) []bench.Workload { return s.WorkloadsOf(s.Collective(), ranks) }

// Collective returns the one that the flags name.
func (s *Settings) Collective() plan.Collective { return s.workload.Collective }

// WorkloadsOf is Workloads for any collective.
func (s *Settings) WorkloadsOf(collective plan.Collective, ranks int) (all []bench.Workload) {
	w := s.workload
	w.Collective, w.Ranks = collective, ranks
	for _, bytes := range s.bytes {
		if w = w.Sized(bytes); w.Count > 0 {
			all = append(all, w)
		}
	}
	return all
}

// Title names the workloads.
func (s *Settings) Title(ranks int) string {
	return fmt.Sprintf("%s of %v, %d ranks", bench.CollectiveName(s.workload.Collective), s.workload.Type, ranks)
}

// Limit applies the timeout.
func (s *Settings) Limit(ctx context.Context) (context.Context, context.CancelFunc) {
	return context.WithTimeoutCause(ctx, s.Timeout, fmt.Errorf("not done after %v: see --timeout", s.Timeout))
}

// ErrReported ends the program with no further message.
var ErrReported = errors.New("already reported")

// Main runs a comparison's program, as its referee or as a rank, and exits if it fails.
func Main(referee, rank func(context.Context) error) {
	ctx, stop, role := context.Background(), func() {}, rank
	if os.Getenv(refereeVariable) == "" {
		role = referee
		ctx, stop = signal.NotifyContext(ctx, syscall.SIGINT, syscall.SIGTERM)
	}
	err := role(ctx)
	stop()
	if err == nil {
		return
	}
	if !errors.Is(err, ErrReported) {
		fmt.Fprintln(os.Stderr, "bench:", err)
	}
	os.Exit(1)
}
