package shoal

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"

	"github.com/shoal/shoal/internal/bootstrap"
	"github.com/shoal/shoal/internal/comm"
	"github.com/shoal/shoal/internal/config"
)

// CommOption adjusts a new communicator.
type CommOption struct {
	ordinals    []int
	compression Compression
}

// OnGPU lets a communicator take buffers on a GPU as well as in host memory. Ranks may share a GPU.
// Given several ordinals, rank r takes the one at r modulo their number.
func OnGPU(ordinal int, more ...int) CommOption {
	return CommOption{ordinals: append([]int{ordinal}, more...)}
}

// Init joins the ranks that the launcher started with this one. A lone process is a world of one.
// Settings are read from the environment now. The context covers only the joining.
func Init(ctx context.Context, options ...CommOption) (*Comm, error) {
	return connect(ctx, options, func(cfg *config.Config) (*bootstrap.Group, error) {
		return bootstrap.FromLauncher(ctx, cfg)
	})
}

// ID tells ranks where to meet, and holds the secret that lets them in. It serves one communicator.
type ID [128]byte

// NewID returns an ID for the program to pass to each rank. The process that calls it need not be a
// rank, but must live until all have joined.
func NewID() (ID, error) {
	cfg, err := config.Load()
	if err != nil {
		return ID{}, invalidf("%v", err)
	}
	id, err := bootstrap.NewID(cfg)
	return ID(id), public(err)
}

// Join returns when size ranks, numbered from 0, have called it with the same ID.
func Join(ctx context.Context, id ID, rank, size int, options ...CommOption) (*Comm, error) {
	if size < 1 || rank < 0 || rank >= size {
		return nil, invalidf("there is no rank %d among %d; number at least one rank from 0", rank, size)
	}
	return connect(ctx, options, func(cfg *config.Config) (*bootstrap.Group, error) {
		return bootstrap.Join(ctx, cfg, bootstrap.ID(id), rank, size)
	})
}

// Local makes n ranks in this process, and returns them in order. Give each its own goroutine, or
// put their calls in one [Group].
func Local(ctx context.Context, n int, options ...CommOption) ([]*Comm, error) {
	if n < 1 {
		return nil, invalidf("cannot make %d ranks; ask for at least one", n)
	}
	cfg, err := prepare(ctx, options)
	if err != nil {
		return nil, err
	}
	groups, err := bootstrap.Local(ctx, cfg, n)
	if err != nil {
		return nil, public(err)
	}
	comms, errs := make([]*Comm, n), make([]error, n)
	var opening sync.WaitGroup
	for i, group := range groups {
		opening.Go(func() { comms[i], errs[i] = open(ctx, group, cfg, options) })
	}
	opening.Wait()
	// A rank that could not go on is lost to the others, so its own error says more.
	if cause := slices.IndexFunc(errs, func(err error) bool { return err != nil && !errors.Is(err, ErrRankLost) }); cause >= 0 {
		errs[0] = errs[cause]
	}
	if err := cmp.Or(errs...); err != nil {
		for _, comm := range comms {
			_ = comm.Close() // the first error is the one that matters
		}
		return nil, err
	}
	return comms, nil
}

func prepare(ctx context.Context, options []CommOption) (*config.Config, error) {
	if err := checkContext(ctx); err != nil {
		return nil, err
	}
	var compression Compression
	for _, option := range options {
		if err := option.compression.check(); err != nil {
			return nil, err
		}
		compression = cmp.Or(option.compression, compression)
		for _, ordinal := range option.ordinals {
			if ordinal < 0 {
				return nil, invalidf("there is no GPU %d; GPUs are numbered from 0", ordinal)
			}
		}
	}
	cfg, err := config.LoadFor(ctx)
	if err != nil {
		return nil, invalidf("%v", err)
	}
	cfg.LowPrecision = cmp.Or(config.CompressionMode(compression), cfg.LowPrecision)
	return cfg, nil
}

func connect(ctx context.Context, options []CommOption, meet func(*config.Config) (*bootstrap.Group, error)) (*Comm, error) {
	cfg, err := prepare(ctx, options)
	if err != nil {
		return nil, err
	}
	group, err := meet(cfg)
	if err != nil {
		return nil, public(err)
	}
	return open(ctx, group, cfg, options)
}

func open(ctx context.Context, group *bootstrap.Group, cfg *config.Config, options []CommOption) (*Comm, error) {
	ordinal := comm.NoGPU
	for _, option := range options {
		if len(option.ordinals) > 0 {
			ordinal = option.ordinals[group.Rank()%len(option.ordinals)]
		}
	}
	core, err := comm.Open(ctx, group, cfg, ordinal)
	return newComm(ctx, core, err)
}
