package sim

import (
	"errors"
	"fmt"
	"math"
	"strings"
	"text/tabwriter"

	"github.com/shoal/shoal/internal/algo"
	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/config"
	"github.com/shoal/shoal/internal/engine/gpu"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/reduce"
	"github.com/shoal/shoal/internal/textfile"
	"github.com/shoal/shoal/internal/tune"
)

const (
	// A call of more passes than steadyPasses is taken to go on at the pace of the second half of those.
	steadyPasses = 16
	// maxBlockSteps keeps a run within about a minute.
	maxBlockSteps = 32 << 20
)

// EngineReport is what `shoal sim --engine` prints.
type EngineReport struct {
	Kind       string         `json:"kind"` // always "prediction"
	Collective string         `json:"collective"`
	Hosts      int            `json:"hosts"`
	Ranks      int            `json:"ranks"`
	BlockGBps  float64        `json:"block_gbps"`
	NICGBps    float64        `json:"nic_gbps"`
	Results    []EngineResult `json:"results"`
}

// EngineResult is the prediction for one size, with what the engine chose for it.
type EngineResult struct {
	Bytes      int     `json:"bytes"`
	Predicted  float64 `json:"predicted_us"`
	BusGBps    float64 `json:"bus_gbps"`
	Algorithm  string  `json:"algorithm"`
	Blocks     int     `json:"blocks"`
	SliceBytes int     `json:"slice_bytes"`
	// InsideBusy and NetworkBusy are the shares of the time for which the busiest such link carries data.
	InsideBusy  float64 `json:"inside_busy"`
	NetworkBusy float64 `json:"network_busy"`
}

// PredictEngine runs Shoal's own GPU engine on the cluster, over RDMA with GPUDirect. Selection chooses the plan unless
// the algorithm is given, and the engine cuts the call. blockGBps, unless zero, replaces the cost model's rate of a block.
func (c *Cluster) PredictEngine(collective plan.Collective, algorithm plan.Algorithm, blockGBps float64, sizes []int) (*EngineReport, error) {
	switch {
	case c.Hosts < 2:
		return nil, errors.New("one host runs fused kernels, which the simulator does not know: give --hosts 2 or more")
	case !(blockGBps >= 0) || math.IsInf(blockGBps, 1):
		return nil, errors.New("a block's speed must be a number of gigabytes a second above zero, such as 10")
	}
	machine := c.machine()
	if _, err := plan.Build(machine.Spec(collective, max(algorithm, plan.DDAFlat), 0), 0); err != nil {
		return nil, err
	}
	e := engine{cluster: c, router: tune.NewRouter(tune.Policy{Config: config.Default()}, machine, 0), prices: machine.StepPrices()}
	if blockGBps > 0 {
		e.prices.BlockRate = blockGBps * 1e3
	}
	report := &EngineReport{"prediction", collective.String(), c.Hosts, c.Ranks(), e.prices.BlockRate / 1e3, machine.Adapters.GBps, nil}
	for _, bytes := range sizes {
		result, err := e.predict(collective, algorithm, bytes)
		if err != nil {
			return nil, err
		}
		report.Results = append(report.Results, result)
	}
	return report, nil
}

type engine struct {
	cluster *Cluster
	router  *tune.Router
	prices  algo.StepPrices
	// programs are those of the last size's route, and steps is the number of them all.
	route    *call.Route
	programs []blockProgram
	steps    int
}

var errTooLong = fmt.Errorf("its blocks would take more than %d million steps: use fewer hosts or smaller sizes, or leave "+
	"out --engine", maxBlockSteps>>20)

func (e *engine) predict(collective plan.Collective, algorithm plan.Algorithm, bytes int) (EngineResult, error) {
	ranks := e.cluster.Ranks()
	c := call.Call{Shape: call.Shape{Collective: collective, Algorithm: algorithm, Type: reduce.Uint8}}
	if collective != plan.Barrier {
		c.Count = call.CeilDiv(bytes, max(collective.Parts(ranks)))
	}
	if err := e.router.Route(&c); err != nil {
		return EngineResult{}, err
	}
	l := launch{chunkBytes: c.Route.ChunkBytes(c.PartBytes())}
	l.sliceBytes, l.slices, l.blocks = gpu.Forecast(&e.cluster.sizes, &c)
	err := e.load(&c)
	var took times
	if err == nil {
		took, err = e.run(l)
	}
	if err != nil {
		return EngineResult{}, fmt.Errorf("%v of %s: %w", c.Algorithm, textfile.FormatSize(bytes), err)
	}
	return EngineResult{
		Bytes: bytes, Predicted: took.call / nanoseconds, BusGBps: collective.BusFactor(ranks) * float64(bytes) / took.call,
		Algorithm: c.Algorithm.String(), Blocks: l.blocks, SliceBytes: l.sliceBytes,
		InsideBusy: took.inside / took.call, NetworkBusy: took.network / took.call,
	}, nil
}

// load builds every rank's program for the call's route.
func (e *engine) load(c *call.Call) error {
	if e.route == c.Route {
		return nil
	}
	e.route, e.programs, e.steps = c.Route, nil, 0
	spec := e.router.Spec(c.Collective, c.Algorithm, 0)
	for rank := range spec.Ranks {
		program, err := plan.Build(spec, rank)
		if err != nil {
			return err
		}
		for _, channel := range program.Channels {
			e.steps += len(channel)
		}
		if e.programs = append(e.programs, newBlockProgram(program)); e.steps > maxBlockSteps/steadyPasses {
			return errTooLong
		}
	}
	return nil
}

// times are in nanoseconds: that of a call, and those for which the busiest links carried data.
type times struct{ call, inside, network float64 }

func (e *engine) run(l launch) (times, error) {
	runSlices := func(count int) (times, error) {
		if count*e.steps > maxBlockSteps {
			return times{}, errTooLong
		}
		shortened := l
		shortened.slices = count
		r, err := runKernels(e.cluster, e.prices, e.programs, shortened)
		if err != nil {
			return times{}, err
		}
		busiest := r.busiest()
		return times{r.end, busiest[insideHost].time, busiest[betweenHosts].time}, nil
	}
	steady := l.stripes(len(e.programs[0].channels)) * steadyPasses
	if l.slices <= steady {
		return runSlices(l.slices)
	}
	whole, err := runSlices(steady)
	if err != nil {
		return times{}, err
	}
	half, err := runSlices(steady / 2)
	more := (float64(l.chunkBytes)/float64(l.sliceBytes) - float64(steady)) / float64(steady/2)
	extended := func(half, whole float64) float64 { return whole + more*(whole-half) }
	return times{extended(half.call, whole.call), extended(half.inside, whole.inside), extended(half.network, whole.network)}, err
}

func (r *EngineReport) String() string {
	var text strings.Builder
	out := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	say := func(format string, args ...any) { _, _ = fmt.Fprintf(out, format, args...) } // a builder takes all
	say("PREDICTION, not a measurement.\nShoal's GPU engine runs %s on %d x %d ranks, with GPUDirect.\n", r.Collective, r.Hosts, r.Ranks/r.Hosts)
	say("An adapter carries %.3g GB/s, and a block is taken to send %.3g GB/s.\n\n", r.NICGBps, r.BlockGBps)
	say("size\tus\tbus GB/s\talgorithm\tblocks\tslice\tbusy inside\tbusy between hosts\n")
	for _, row := range r.Results {
		say("%s\t%.1f\t%.1f\t%s\t%d\t%s\t%.0f%%\t%.0f%%\n", textfile.FormatSize(row.Bytes), row.Predicted, row.BusGBps, row.Algorithm,
			row.Blocks, textfile.FormatSize(row.SliceBytes), 100*row.InsideBusy, 100*row.NetworkBusy)
	}
	_ = out.Flush()
	return strings.TrimSuffix(text.String(), "\n")
}
