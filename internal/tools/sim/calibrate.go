package sim

import (
	"cmp"
	"math"
	"slices"

	"gonum.org/v1/gonum/optimize"

	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/textfile"
	"github.com/shoal/shoal/internal/tools/benchlog"
)

// Log is a benchmark's timings, with the plans that stand for what it ran.
type Log struct {
	run     benchlog.Run
	cluster *Cluster
	rows    []timing
}

type timing struct {
	benchlog.Row
	profile  *Profile
	protocol plan.Protocol
	fitted   bool
}

// ReadLog takes the file's run that is fastest at its largest size, which in a table of latencies is the best
// column. What the file does not say is taken from the cluster and the collective.
func (c *Cluster) ReadLog(path string, collective plan.Collective) (*Log, error) {
	runs, err := benchlog.Read(path)
	if err != nil {
		return nil, err
	}
	rate := func(run benchlog.Run) float64 {
		largest := slices.MaxFunc(run.Rows, func(a, b benchlog.Row) int { return a.Bytes - b.Bytes })
		return float64(largest.Bytes) / largest.Microseconds
	}
	l := &Log{run: slices.MaxFunc(runs, func(a, b benchlog.Run) int { return cmp.Compare(rate(a), rate(b)) })}
	if l.run.Collective == benchlog.Unknown {
		l.run.Collective = collective
	}
	gpus, ranks := len(c.hardware.Machine.GPUs), cmp.Or(l.run.Ranks, c.Ranks())
	hosts := cmp.Or(l.run.Hosts, (ranks+gpus-1)/gpus)
	if ranks < 2 || ranks%hosts != 0 {
		return nil, textfile.Errorf(path, 0, "its %d ranks cannot be spread evenly over hosts with %d GPUs: give a log of two or more "+
			"ranks, and the topology of its machine", ranks, gpus)
	}
	if l.cluster, err = NewCluster(c.hardware, hosts, ranks/hosts); err != nil {
		return nil, textfile.Errorf(path, 0, "%w", err)
	}
	profiles := map[plan.Algorithm]*Profile{}
	for _, row := range l.run.Rows {
		spec := l.standIn(row)
		if profiles[spec.Algorithm] == nil {
			if profiles[spec.Algorithm], err = l.cluster.Profile(spec); err != nil {
				return nil, textfile.Errorf(path, row.Line, "%w", err)
			}
		}
		if row.Microseconds <= 0 {
			return nil, textfile.Errorf(path, row.Line, "the time is not above zero: remove the row")
		}
		protocol, _ := plan.ParseProtocol(row.Protocol) // any, if the log names none
		l.rows = append(l.rows, timing{Row: row, profile: profiles[spec.Algorithm], protocol: protocol})
	}
	return l, nil
}

// mostChannels is enough for a ring to use every link of a mesh of eight.
const mostChannels = 7

// standIn returns the plan that a row of Shoal's names. For other libraries, whose logs seldom say what ran, it is
// a ring that uses every link or, where the links are shared by partitions, a plain ring in rank order.
func (l *Log) standIn(row benchlog.Row) plan.Spec {
	c, collective := l.cluster, l.run.Collective
	algorithm, _ := plan.ParseAlgorithm(row.Algorithm)
	for _, fallback := range []plan.Algorithm{plan.Ring, plan.DDAFlat} {
		if !plan.Applies(collective, algorithm) {
			algorithm = fallback
		}
	}
	spec := c.Spec(collective, algorithm, DefaultChannels)
	switch {
	case l.run.Shoal || c.Hosts > 1:
	case spec.Placement == nil:
		spec.Channels = min(plan.DistinctRings(spec.Ranks), mostChannels)
	case spec.Placement.Groups != nil:
		spec.Placement, spec.Channels = nil, 1
	}
	return spec
}

// A fit scales three of the figures.
type fit func(f *Figures, a, b, c float64)

// fitInside leaves the hop under ll alone, because one log cannot tell it from the start of a call.
func fitInside(f *Figures, start, simple, efficiency float64) {
	f.Start *= start
	f.Inside = Tier{f.Inside.LLHop, f.Inside.SimpleHop * simple, f.Inside.Efficiency * efficiency}
}

func fitNetwork(f *Figures, ll, simple, efficiency float64) {
	f.Network = Tier{f.Network.LLHop * ll, f.Network.SimpleHop * simple, f.Network.Efficiency * efficiency}
}

func fitBoth(f *Figures, start, simple, efficiency float64) {
	fitInside(f, start, simple, efficiency)
	fitNetwork(f, 1, simple, efficiency)
}

// Calibrate fits three figures to each log's rows that are nearest the sizes. A log of one host gives the
// figures inside a host, and then one of several hosts gives only the network's.
func Calibrate(logs []*Log, sizes []int) (Figures, error) {
	figures, insideKnown := Typical, false
	byHosts := slices.SortedStableFunc(slices.Values(logs), func(a, b *Log) int { return a.cluster.Hosts - b.cluster.Hosts })
	for i, l := range byHosts {
		if i > 0 && (l.cluster.Hosts == 1 || byHosts[i-1].cluster.Hosts > 1) {
			return figures, textfile.Errorf(l.run.Path, 0, "it would undo the fit to %s: give at most one log of one host, and one of "+
				"several", byHosts[i-1].run.Path)
		}
		if err := l.choose(sizes); err != nil {
			return figures, err
		}
		switch {
		case l.cluster.Hosts == 1:
			figures, insideKnown = l.fit(figures, fitInside), true
		case insideKnown:
			figures = l.fit(figures, fitNetwork)
		default:
			figures = l.fit(figures, fitBoth)
		}
	}
	return figures, nil
}

const fittedFigures = 3

func (l *Log) choose(sizes []int) error {
	chosen := map[int]bool{}
	for _, size := range sizes {
		off := func(t timing) float64 { return math.Abs(math.Log(float64(t.Bytes) / float64(size))) }
		chosen[slices.MinFunc(l.rows, func(a, b timing) int { return cmp.Compare(off(a), off(b)) }).Bytes] = true
	}
	if len(chosen) < fittedFigures {
		return textfile.Errorf(l.run.Path, 0, "only %d of its sizes are nearest those of --fit: name %d that it has, far apart",
			len(chosen), fittedFigures)
	}
	for i, row := range l.rows {
		l.rows[i].fitted = chosen[row.Bytes]
	}
	return nil
}

// pull draws a figure that the rows leave open towards its typical value.
const pull = 1e-4

func (l *Log) fit(typical Figures, scale fit) Figures {
	figuresAt := func(x []float64) Figures {
		f := typical
		scale(&f, math.Exp(x[0]), math.Exp(x[1]), math.Exp(x[2]))
		return f
	}
	problem := optimize.Problem{Func: func(x []float64) float64 {
		f, loss := figuresAt(x), pull*(x[0]*x[0]+x[1]*x[1]+x[2]*x[2])
		for _, row := range l.rows {
			if row.fitted {
				loss += math.Pow(math.Log(row.profile.Predict(f, row.protocol, row.Bytes).Microseconds/row.Microseconds), 2)
			}
		}
		return loss
	}}
	// A change of protocol or of the busiest link leaves plateaus, so the search has several starts.
	best := []float64{0, 0, 0}
	for _, start := range [][]float64{{0, 0, 0}, {1, 1, -1}, {-1, -1, -1}, {0, 2, 0}} {
		result, err := optimize.Minimize(problem, start, nil, &optimize.NelderMead{SimplexSize: 0.5})
		if err == nil && result.F < problem.Func(best) {
			best = result.X
		}
	}
	return figuresAt(best)
}
