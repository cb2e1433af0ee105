package comm

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"

	"github.com/shoal/shoal/internal/bootstrap"
	"github.com/shoal/shoal/internal/config"
	"github.com/shoal/shoal/internal/fault"
)

// JoinOption adjusts a new communicator. Later options override earlier ones, field by field.
type JoinOption struct {
	// Ordinals are GPUs, of which rank r takes the one at r modulo their number.
	Ordinals    []int
	Compression config.CompressionMode
	ZeroCTA     bool
	// Name and JobRanks are what the program calls the communicator, and each of its ranks. JobRanks is for Join, and for a
	// lone rank.
	Name     string
	JobRanks []int
}

// Init joins the ranks that the launcher started with this one.
func Init(ctx context.Context, options []JoinOption) (*Comm, error) {
	return connect(ctx, options, func(cfg *config.Config) (*bootstrap.Group, error) {
		return bootstrap.FromLauncher(ctx, cfg)
	})
}

// NewID returns an ID for Join.
func NewID() (bootstrap.ID, error) {
	cfg, err := config.Load()
	if err != nil {
		return bootstrap.ID{}, fault.Invalidf("%v", err)
	}
	return bootstrap.NewID(cfg)
}

// Join returns when size ranks, numbered from 0, have called it with the same IDs, of which there is at least one.
func Join(ctx context.Context, ids []bootstrap.ID, rank, size int, options []JoinOption) (*Comm, error) {
	if size < 1 || rank < 0 || rank >= size {
		return nil, fault.Invalidf("there is no rank %d among %d; number at least one rank from 0", rank, size)
	}
	named := namesOf(options)
	ctx, err := named.claim(ctx, rank, size)
	if err != nil {
		return nil, err
	}
	return connect(ctx, options, func(cfg *config.Config) (*bootstrap.Group, error) {
		group, err := bootstrap.JoinScalable(ctx, cfg, ids, rank, size)
		return group, named.explain(err)
	})
}

// Local makes n ranks in this process, and returns them in order.
func Local(ctx context.Context, n int, options []JoinOption) ([]*Comm, error) {
	if n < 1 {
		return nil, fault.Invalidf("cannot make %d ranks; ask for at least one", n)
	}
	cfg, err := prepare(ctx, options)
	if err != nil {
		return nil, err
	}
	if ctx, err = namesOf(options).claim(ctx, 0, n); err != nil {
		return nil, err
	}
	groups, err := bootstrap.Local(ctx, cfg, n)
	if err != nil {
		return nil, err
	}
	comms, errs := make([]*Comm, n), make([]error, n)
	var opening sync.WaitGroup
	for i, group := range groups {
		opening.Go(func() { comms[i], errs[i] = openComm(ctx, group, cfg, options) })
	}
	opening.Wait()
	// A rank that could not go on is lost to the others, so its own error says more.
	isCause := func(err error) bool { return err != nil && !errors.Is(err, fault.Sentinels[fault.RankLost]) }
	if cause := slices.IndexFunc(errs, isCause); cause >= 0 {
		errs[0] = errs[cause]
	}
	if err := cmp.Or(errs...); err != nil {
		for _, c := range comms {
			_ = c.Close() // the first error is the one that matters
		}
		return nil, err
	}
	return comms, nil
}

func prepare(ctx context.Context, options []JoinOption) (*config.Config, error) {
	if err := checkContext(ctx); err != nil {
		return nil, err
	}
	var compression config.CompressionMode
	for _, option := range options {
		if err := checkCompression(option.Compression); err != nil {
			return nil, err
		}
		compression = cmp.Or(option.Compression, compression)
		for _, ordinal := range option.Ordinals {
			if ordinal < 0 {
				return nil, fault.Invalidf("there is no GPU %d; GPUs are numbered from 0", ordinal)
			}
		}
	}
	cfg, err := config.LoadFor(ctx)
	if err != nil {
		return nil, fault.Invalidf("%v", err)
	}
	cfg.LowPrecision = cmp.Or(compression, cfg.LowPrecision)
	cfg.ZeroCTA = cfg.ZeroCTA || slices.ContainsFunc(options, func(option JoinOption) bool { return option.ZeroCTA })
	return cfg, nil
}

func connect(ctx context.Context, options []JoinOption, rendezvous func(*config.Config) (*bootstrap.Group, error)) (*Comm, error) {
	cfg, err := prepare(ctx, options)
	if err != nil {
		return nil, err
	}
	group, err := rendezvous(cfg)
	if err != nil {
		return nil, err
	}
	return openComm(ctx, group, cfg, options)
}

func openComm(ctx context.Context, group *bootstrap.Group, cfg *config.Config, options []JoinOption) (*Comm, error) {
	group.SetLabel(namesOf(options).label)
	ordinal := NoGPU
	for _, option := range options {
		if len(option.Ordinals) > 0 {
			ordinal = option.Ordinals[group.Rank()%len(option.Ordinals)]
		}
	}
	parts, err := Open(ctx, group, cfg, ordinal)
	return newComm(ctx, parts, err)
}
