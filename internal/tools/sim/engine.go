package sim

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"
	"text/tabwriter"

	"github.com/shoal/shoal/internal/algo"
	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/config"
	"github.com/shoal/shoal/internal/engine/gpu"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/reduce"
	"github.com/shoal/shoal/internal/textfile"
	"github.com/shoal/shoal/internal/tools/benchlog"
	"github.com/shoal/shoal/internal/tune"
)

const (
	// A long call is taken to go on at its pace between settlingPasses, after its lag, and twice as many.
	settlingPasses = 4
	// maxBlockSteps keeps a run within about a minute.
	maxBlockSteps = 32 << 20
)

// EngineReport is what `shoal sim --engine` prints.
type EngineReport struct {
	Kind       string         `json:"kind"` // always "prediction"
	Collective string         `json:"collective"`
	Hosts      int            `json:"hosts"`
	Ranks      int            `json:"ranks"`
	NICGBps    float64        `json:"nic_gbps"`
	Results    []EngineResult `json:"results"`
}

// EngineResult is the prediction for one size, with what the engine chose for it.
type EngineResult struct {
	Bytes      int     `json:"bytes"`
	Predicted  float64 `json:"predicted_us"`
	BusGBps    float64 `json:"bus_gbps"`
	Algorithm  string  `json:"algorithm"`
	Protocol   string  `json:"protocol"`
	Kernel     string  `json:"kernel"`
	Blocks     int     `json:"blocks"`
	BlockGBps  float64 `json:"block_gbps"`
	SliceBytes int     `json:"slice_bytes"`
	// InsideBusy and NetworkBusy are the shares of the time for which the busiest such link carries data.
	InsideBusy  float64 `json:"inside_busy"`
	NetworkBusy float64 `json:"network_busy"`
	// Measured is the least time that the logs of Compare have for the size, if any.
	Measured float64 `json:"measured_us,omitempty"`
}

// PredictEngine runs Shoal's own GPU engine on the cluster, over RDMA with GPUDirect. On one host it gives the cost model's price. Selection chooses the plan unless
// the algorithm is given, and the engine cuts the call. blockGBps, unless zero, replaces the cost model's rate of a block.
func (c *Cluster) PredictEngine(collective plan.Collective, algorithm plan.Algorithm, blockGBps float64, sizes []int) (*EngineReport, error) {
	switch {
	case c.Ranks() < 2:
		return nil, errors.New("one rank has nobody to talk to: give --gpus or --hosts 2 or more")
	case c.Hosts == 1 && blockGBps != 0:
		return nil, errors.New("only the blocks of several hosts are simulated: give --hosts 2 or more, or leave out --block-gbps")
	case !(blockGBps >= 0) || math.IsInf(blockGBps, 1):
		return nil, errors.New("a block's speed must be a number of gigabytes a second above zero, such as 10")
	}
	machine := c.machine()
	if _, err := plan.Build(machine.Spec(collective, max(algorithm, plan.DDAFlat), 0), 0); err != nil {
		return nil, err
	}
	e := engine{cluster: c, router: tune.NewRouter(tune.Policy{Config: config.Default()}, machine, 0), blockGBps: blockGBps}
	report := &EngineReport{"prediction", collective.String(), c.Hosts, c.Ranks(), machine.Adapters.GBps, nil}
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
	cluster   *Cluster
	router    *tune.Router
	blockGBps float64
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
	f, prices := gpu.ForecastOf(&e.cluster.sizes, &c), e.router.StepPrices(c.Kernel)
	prices.BlockRate = cmp.Or(e.blockGBps*1e3, prices.BlockRate)
	took, err := e.run(&c, f, prices)
	if err != nil {
		return EngineResult{}, fmt.Errorf("%v of %s: %w", c.Algorithm, textfile.FormatSize(bytes), err)
	}
	return EngineResult{
		Bytes: bytes, Predicted: took.call / nanoseconds, BusGBps: collective.BusFactor(ranks) * float64(bytes) / took.call,
		Algorithm: c.Algorithm.String(), Protocol: c.Protocol.String(), Kernel: c.Kernel.String(), Blocks: f.Blocks, BlockGBps: prices.BlockRate / 1e3,
		SliceBytes: f.SliceBytes, InsideBusy: took.inside / took.call, NetworkBusy: took.network / took.call,
	}, nil
}

// kernels returns the model of each rank's kernel, and how many passes a run needs to find their steady pace.
func (e *engine) kernels(c *call.Call, f *gpu.Forecast) (all []kernel, passes int, err error) {
	spec, steps := e.router.Spec(c.Collective, c.Algorithm, 0), 0
	for rank := range spec.Ranks {
		program, err := plan.Build(spec, rank)
		if err != nil {
			return nil, 0, err
		}
		if f.Group > 0 {
			all = append(all, newTwoShot(&e.cluster.sizes, c, rank, program))
		} else {
			all = append(all, newInterpreter(program))
		}
		steps, passes = steps+all[rank].steps(f), max(passes, 2*call.RoundUp(all[rank].lag()+settlingPasses, 2))
		if steps*min(passes, f.Passes) > maxBlockSteps {
			return nil, 0, errTooLong
		}
	}
	return all, passes, nil
}

// times are in nanoseconds: that of a call, and those for which the busiest links carried data.
type times struct{ call, inside, network float64 }

// price returns the cost model's time. It is used on one host, whose kernels the simulator cannot follow step by step.
func (e *engine) price(c *call.Call) (times, error) {
	profile, err := e.cluster.Profile(e.router.Spec(c.Collective, c.Algorithm, 0))
	if err != nil {
		return times{}, err
	}
	onWire := float64(c.Route.ChunkBytes(c.PartBytes())) / algo.Payload[c.Protocol]
	return times{call: e.router.Price(c.Shape) * nanoseconds, inside: profile.busiest[insideHost].time * onWire}, nil
}

func (e *engine) run(c *call.Call, f gpu.Forecast, prices algo.StepPrices) (times, error) {
	if e.cluster.Hosts == 1 {
		return e.price(c)
	}
	kernels, steady, err := e.kernels(c, &f)
	if err != nil {
		return times{}, err
	}
	runPasses := func(passes int) (times, error) {
		shortened := f
		shortened.Passes = passes
		r, err := runKernels(e.cluster, prices, kernels, shortened)
		if err != nil {
			return times{}, err
		}
		busiest := r.busiest()
		return times{r.end, busiest[insideHost].time, busiest[betweenHosts].time}, nil
	}
	if f.Passes <= steady+2 { // the last two may be short
		return runPasses(f.Passes)
	}
	whole, err := runPasses(steady)
	if err != nil {
		return times{}, err
	}
	half, err := runPasses(steady / 2)
	passBytes := f.SliceBytes * max(1, f.Blocks/len(c.Route.Program.Channels))
	more := (float64(f.ChunkBytes)/float64(passBytes) - float64(steady)) / float64(steady/2)
	extended := func(half, whole float64) float64 { return whole + more*(whole-half) }
	return times{extended(half.call, whole.call), extended(half.inside, whole.inside), extended(half.network, whole.network)}, err
}

// Compare puts a log's times beside the predictions of the same sizes.
func (r *EngineReport) Compare(path string) error {
	runs, err := benchlog.Read(path)
	for _, run := range runs {
		if run.Collective != benchlog.Unknown && run.Collective.String() != r.Collective || run.Ranks != 0 && run.Ranks != r.Ranks {
			return textfile.Errorf(path, 0, "it is not of %s on %d ranks: give the collective, --hosts and --gpus of the log", r.Collective, r.Ranks)
		}
		for _, row := range run.Rows {
			if i := slices.IndexFunc(r.Results, func(result EngineResult) bool { return result.Bytes == row.Bytes }); i >= 0 {
				r.Results[i].Measured = min(cmp.Or(r.Results[i].Measured, row.Microseconds), row.Microseconds)
			}
		}
	}
	return err
}

func (r *EngineReport) String() string {
	var text strings.Builder
	out := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	say := func(format string, args ...any) { _, _ = fmt.Fprintf(out, format, args...) } // a builder takes all
	say("PREDICTION, not a measurement.\nShoal's GPU engine runs %s on %d x %d ranks", r.Collective, r.Hosts, r.Ranks/r.Hosts)
	if r.Hosts > 1 {
		say(", with GPUDirect and adapters of %.3g GB/s", r.NICGBps)
	}
	say(".\n\nsize\tus\tbus GB/s\talgorithm\tprotocol\tkernel\tblocks\tGB/s each\tslice\tbusy inside\tbusy between hosts")
	if slices.ContainsFunc(r.Results, func(row EngineResult) bool { return row.Measured != 0 }) {
		say("\tthe log's us")
	}
	for _, row := range r.Results {
		say("\n%s\t%.1f\t%.1f\t%s\t%s\t%s\t%d\t%.3g\t%s\t%.0f%%\t%.0f%%", textfile.FormatSize(row.Bytes), row.Predicted, row.BusGBps, row.Algorithm,
			row.Protocol, row.Kernel, row.Blocks, row.BlockGBps, textfile.FormatSize(row.SliceBytes), 100*row.InsideBusy, 100*row.NetworkBusy)
		if row.Measured != 0 {
			say("\t%.1f", row.Measured)
		} else {
			say("\t")
		}
	}
	_ = out.Flush()
	return text.String()
}
