package shoal

import (
	"context"

	"github.com/shoal/shoal/internal/bootstrap"
	"github.com/shoal/shoal/internal/comm"
)

// CommOption adjusts a new communicator.
type CommOption struct{ core comm.JoinOption }

// OnGPU lets a communicator take buffers on a GPU as well as in host memory. Ranks may share a GPU.
// Given several ordinals, rank r takes the one at r modulo their number.
func OnGPU(ordinal int, more ...int) CommOption {
	return CommOption{comm.JoinOption{Ordinals: append([]int{ordinal}, more...)}}
}

// Named gives a communicator the name that errors, shoal status, metrics and traces call it by.
func Named(name string) CommOption { return CommOption{comm.JoinOption{Name: name}} }

// ZeroCTA runs some collectives on the GPU's copy engines, which leaves all multiprocessors to the program's own kernels. It
// applies to an all-gather whose destination is in a [Window], and to an all-to-all that is not in place and whose source is
// in one. Every rank must pass the option, and give such a call the same part of the same window. NCCL_CTA_POLICY=2 does the
// same.
func ZeroCTA() CommOption { return CommOption{comm.JoinOption{ZeroCTA: true}} }

// Init joins the ranks that the launcher started with this one. A lone process is a world of one.
// Settings are read from the environment now. The context covers only the joining.
func Init(ctx context.Context, options ...CommOption) (*Comm, error) {
	core, err := comm.Init(ctx, joinOptions(options))
	return newComm(core), publicUnlessEnded(ctx, err)
}

// ID tells ranks where to meet, and holds the secret that lets them in. It serves one communicator.
type ID [128]byte

// NewID returns an ID for the program to pass to each rank. The process that calls it need not be a
// rank, but must live until all have joined.
func NewID() (ID, error) {
	id, err := comm.NewID()
	return ID(id), public(err)
}

// Join returns when size ranks, numbered from 0, have called it with the same ID.
func Join(ctx context.Context, id ID, rank, size int, options ...CommOption) (*Comm, error) {
	core, err := comm.Join(ctx, []bootstrap.ID{bootstrap.ID(id)}, rank, size, joinOptions(options))
	return newComm(core), publicUnlessEnded(ctx, err)
}

// Local makes n ranks in this process, and returns them in order. Give each its own goroutine, or
// put their calls in one [Group].
func Local(ctx context.Context, n int, options ...CommOption) ([]*Comm, error) {
	cores, err := comm.Local(ctx, n, joinOptions(options))
	var comms []*Comm
	for _, core := range cores {
		comms = append(comms, newComm(core))
	}
	return comms, publicUnlessEnded(ctx, err)
}

func joinOptions(options []CommOption) (all []comm.JoinOption) {
	for _, option := range options {
		all = append(all, option.core)
	}
	return all
}
