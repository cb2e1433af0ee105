package plan

import "fmt"

// MaxChannels is the most channels that a ring can have.
const MaxChannels = 64

// Applies reports whether the algorithm has a built-in plan for the collective. DDAFlat has one for
// every collective but Send and Recv, which need none.
func Applies(c Collective, a Algorithm) bool {
	return c < NumCollectives && a < NumAlgorithms && algorithms[a].plans[c.planned()] != nil
}

// Build returns one rank's share of a built-in plan, in time proportional to the number of ranks.
func Build(spec Spec, rank int) (*Program, error) {
	spec, err := spec.normalized()
	if err != nil {
		return nil, err
	}
	if rank < 0 || rank >= spec.Ranks {
		return nil, fmt.Errorf("rank %d does not exist: use 0 to %d", rank, spec.Ranks-1)
	}
	return spec.program(rank), nil
}

// BuildAll returns every rank's share of a built-in plan.
func BuildAll(spec Spec) (*Plan, error) {
	spec, err := spec.normalized()
	if err != nil {
		return nil, err
	}
	p := &Plan{
		Name:       spec.Algorithm.String(),
		Collective: spec.Collective,
		Root:       spec.Root,
		Programs:   make([]*Program, spec.Ranks),

		EqualChunks: Bundles(spec.Collective, spec.Algorithm),
	}
	for rank := range p.Programs {
		p.Programs[rank] = spec.program(rank)
	}
	return p, nil
}

// planned returns the collective whose plans c runs.
func (c Collective) planned() Collective {
	if c == Barrier {
		return AllReduce
	}
	return c
}

// normalized checks the spec, fills in its defaults and clears what the collective ignores.
func (s Spec) normalized() (Spec, error) {
	if !s.Collective.Rooted() {
		s.Root = 0
	}
	switch {
	case s.Collective == Send || s.Collective == Recv:
		return s, fmt.Errorf("%s has no plan: name a collective such as %s", s.Collective, AllReduce)
	case !Applies(s.Collective, s.Algorithm):
		return s, fmt.Errorf("%s has no built-in plan for %s: use %s", s.Algorithm, s.Collective, DDAFlat)
	case s.Ranks < 1:
		return s, fmt.Errorf("a plan cannot have %d ranks: use 1 or more", s.Ranks)
	case s.Root < 0 || s.Root >= s.Ranks:
		return s, fmt.Errorf("root %d does not exist: use 0 to %d", s.Root, s.Ranks-1)
	case s.Channels < 0 || s.Channels > MaxChannels:
		return s, fmt.Errorf("a ring cannot have %d channels: use 1 to %d", s.Channels, MaxChannels)
	case s.Hosts != nil && len(s.Hosts) != s.Ranks:
		return s, fmt.Errorf("hosts are given for %d ranks: give one for each of the %d", len(s.Hosts), s.Ranks)
	}
	s.Collective = s.Collective.planned()
	s.Channels = max(s.Channels, 1)
	return s, s.Placement.check(s.Ranks)
}

func (s Spec) program(rank int) *Program {
	if s.Ranks == 1 {
		return oneChannel(1, step(0, Move{From: refs(in(0)), To: refs(out(0)), Final: s.Collective.Reduces()}))
	}
	return algorithms[s.Algorithm].plans[s.Collective](s, rank)
}
