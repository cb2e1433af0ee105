package tune

import (
	"slices"
	"sync"

	"github.com/shoal/shoal/internal/algo"
	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/plan/msccl"
)

const (
	// A shape's hash picks one of the sets. With several ways, the calls of a group or a step seldom evict each other.
	recentBits, recentWays = 6, 4
	maxRemembered          = 1 << 14
)

// Router gives calls their routes, and remembers both its choices and the programs that it built.
type Router struct {
	Selector
	Rank int

	mu     sync.Mutex
	recent [1 << recentBits][recentWays]decision
	routes map[routeKey]*call.Route
	// remembered backs recent where choosing anew could allocate: with a log, or a plugin that may log.
	remembered map[call.Packed]decision
}

// NewRouter returns a rank's router for the engine that the machine describes. It passes over files that are too wide
// for a GPU.
func NewRouter(policy Policy, machine *algo.Machine, rank int) *Router {
	if machine.GPUs != nil && machine.Ranks-1 > plan.MaxPeers {
		policy.Files = slices.DeleteFunc(slices.Clone(policy.Files), func(file *msccl.Algorithm) bool {
			return slices.ContainsFunc(file.Plan.Programs, func(p *plan.Program) bool { return p.MostPeers() > plan.MaxPeers })
		})
	}
	return &Router{Selector: Selector{policy, machine}, Rank: rank}
}

type decision struct {
	request   call.Packed
	algorithm plan.Algorithm
	protocol  plan.Protocol
	kernel    call.Kernel
	route     *call.Route
}

type routeKey struct {
	collective           plan.Collective
	algorithm            plan.Algorithm
	root                 int
	file                 *msccl.Algorithm
	compressed, residual bool
}

// Route replaces the call's algorithm and protocol, which are its options, with the choice, and sets its kernel.
// A send, a receive or a call that is compressed between all ranks needs no plan, and gets only its kernel.
func (r *Router) Route(c *call.Call) (err error) {
	if c.IsTransfer() || c.Compressed() && !c.CompressedBetweenHosts() {
		c.Kernel = r.Kernel(c.Shape)
		return nil
	}
	r.mu.Lock()
	d, found := r.recall(c.Pack())
	if !found {
		err = r.decide(c.Shape, d)
	}
	c.Algorithm, c.Protocol, c.Kernel, c.Route = d.algorithm, d.protocol, d.kernel, d.route
	r.mu.Unlock()
	return err
}

// recall returns the decision for a request, or else room for it, which it takes from the oldest of its set.
func (r *Router) recall(request call.Packed) (d *decision, found bool) {
	set := &r.recent[request.Hash()>>(64-recentBits)]
	for i := range set {
		if set[i].route != nil && set[i].request == request {
			return &set[i], true
		}
	}
	copy(set[1:], set[:])
	return &set[0], false
}

func (r *Router) decide(request call.Shape, d *decision) error {
	if known, found := r.remembered[request.Pack()]; found {
		*d = known
		return nil
	}
	choice, err := r.Choose(&request)
	if err != nil {
		return err
	}
	key := routeKey{request.Collective, choice.Algorithm, int(request.Root), choice.File, request.Compressed(), request.Epilogue.HasResidual()}
	route := r.routes[key]
	if route == nil {
		if route, err = r.build(key); err != nil {
			return err
		}
		if r.routes == nil {
			r.routes = map[routeKey]*call.Route{}
		}
		r.routes[key] = route
	}
	*d = decision{request.Pack(), choice.Algorithm, choice.Protocol, r.Kernel(choice.of(&request)), route}
	if r.Log != nil || r.Tuning.plugin != nil {
		if r.remembered == nil || len(r.remembered) == maxRemembered {
			r.remembered = map[call.Packed]decision{}
		}
		r.remembered[d.request] = *d
	}
	return nil
}

func (r *Router) build(key routeKey) (*call.Route, error) {
	if key.file != nil {
		return &call.Route{Program: key.file.Plan.Programs[r.Rank], ExactChunks: true}, nil
	}
	spec := r.Spec(key.collective, key.algorithm, key.root)
	if r.Config.Invariant && key.collective == plan.AllReduce || r.fixedOrder(key.collective) != plan.AnyAlgorithm {
		spec = r.InvariantSpec(key.collective, key.algorithm, key.root)
	}
	program, err := plan.Build(spec, r.Rank)
	if err == nil && key.residual {
		program.AddResidual()
	}
	return &call.Route{Program: program, Compressed: key.compressed}, err
}
