package main

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/shoal/shoal/bench/internal/contest"
	"github.com/shoal/shoal/internal/tools/bench"
)

// result is everything measured with one number of ranks.
type result struct {
	Ranks        int              `json:"ranks"`
	GPU          string           `json:"gpu"`
	NCCLBlocks   string           `json:"nccl_max_blocks"`
	NCCLVersion  string           `json:"nccl_version,omitempty"`
	NCCLJoin     float64          `json:"nccl_join_ms,omitempty"`
	ShoalJoin    float64          `json:"shoal_join_ms"`
	ScratchBytes int64            `json:"shoal_scratch_bytes"`
	CopyRate     float64          `json:"copy_gbps"` // read plus written
	Transports   string           `json:"shoal_transports,omitempty"`
	Host         *hostLink        `json:"host_link,omitempty"`
	Worst        []worst          `json:"worst_sizes,omitempty"`
	Rates        []rate           `json:"rates,omitempty"`
	Floors       []floor          `json:"floors,omitempty"`
	LeftOut      []string         `json:"left_out,omitempty"`
	Tables       []*contest.Table `json:"tables"`
}

// worst is the size at which a lead is least.
type worst struct {
	Mode  string  `json:"mode"`
	Of    string  `json:"of"`
	Over  string  `json:"over"`
	Bytes int     `json:"bytes"`
	Ratio float64 `json:"ratio"`
}

// rate is how fast each rank sends, and receives as much, by contender.
type rate struct {
	Mode  string             `json:"mode"`
	Bytes int                `json:"bytes"`
	GBps  map[string]float64 `json:"gbps_each_way"`
}

// floor is the time that plain copies take for a call's bytes. Of the kind "copy", they read every rank's input and
// write its output. Of the kind "PCIe", they are those of hostLink.
type floor struct {
	Kind         string             `json:"kind"`
	Mode         string             `json:"mode"`
	Bytes        int                `json:"bytes"`
	Microseconds float64            `json:"time_us"`
	Shares       map[string]float64 `json:"shares"` // the floor over each contender's time
}

func largest(workloads []bench.Workload) int {
	return slices.Index(workloads, slices.MaxFunc(workloads, func(a, b bench.Workload) int { return cmp.Compare(a.Count, b.Count) }))
}

func (r *result) add(mode string, table *contest.Table, workloads []bench.Workload) {
	r.Tables = append(r.Tables, table)
	for _, lead := range table.Leads {
		least := slices.Min(lead.Ratios)
		r.Worst = append(r.Worst, worst{mode, lead.Of, lead.Over, workloads[slices.Index(lead.Ratios, least)].Bytes(), least})
	}
	i := largest(workloads)
	w := workloads[i]
	overTimes := func(amount float64) map[string]float64 {
		quotients := map[string]float64{}
		for _, series := range table.Series {
			quotients[series.Name] = amount / series.Points[i].Microseconds
		}
		return quotients
	}
	if !w.Collective.Rooted() { // where some buffers go unused
		input, output := w.BufferBytes()
		copying := float64(w.Ranks*(input+output)) / r.CopyRate / 1e3
		r.Floors = append(r.Floors, floor{"copy", mode, w.Bytes(), copying, overTimes(copying)})
	}
	if r.Host != nil {
		shares := overTimes(r.Host.Microseconds)
		maps.DeleteFunc(shares, func(name string, _ float64) bool { return isNCCL(name) }) // on one GPU it keeps to device memory
		r.Floors = append(r.Floors, floor{"PCIe", mode, w.Bytes(), r.Host.Microseconds, shares})
	}
	if w.Collective == bench.SendRecv {
		r.Rates = append(r.Rates, rate{mode, w.Bytes(), overTimes(float64(w.Bytes()) / 1e3)})
	}
}

// listed writes each contender's name and figure.
func listed(figures map[string]float64, format string, scale float64) string {
	var entries []string
	for _, name := range allContenders {
		if figure, ran := figures[name]; ran {
			entries = append(entries, name+" "+fmt.Sprintf(format, scale*figure))
		}
	}
	return strings.Join(entries, ", ")
}

func (r *result) notes() []string {
	notes := []string{
		fmt.Sprintf("All ranks share one %s: this says nothing about links between GPUs.", r.GPU),
		fmt.Sprintf("Copy rate %.0f GB/s, read plus written.", r.CopyRate),
	}
	if h := r.Host; h != nil {
		notes = append(notes, fmt.Sprintf("Copies write pinned host memory at %.1f GB/s and read it at %.1f. Writing %.0f MB while reading %.0f MB takes %.0f µs.",
			h.WriteRate, h.ReadRate, float64(h.Written)/1e6, float64(h.Read)/1e6, h.Microseconds))
	}
	for _, f := range r.Floors {
		notes = append(notes, fmt.Sprintf("Share of the %s floor (%.0f µs) at %s, %s: %s.",
			f.Kind, f.Microseconds, bench.FormatSize(f.Bytes), f.Mode, listed(f.Shares, "%.1f%%", 100)))
	}
	for _, rate := range r.Rates {
		notes = append(notes, fmt.Sprintf("GB/s each way at %s, %s: %s.", bench.FormatSize(rate.Bytes), rate.Mode, listed(rate.GBps, "%.0f", 1)))
	}
	for _, w := range r.Worst {
		notes = append(notes, fmt.Sprintf("Worst size for %s over %s, %s: %.2fx at %s.", w.Of, w.Over, w.Mode, w.Ratio, bench.FormatSize(w.Bytes)))
	}
	if r.Transports != "" {
		notes = append(notes, fmt.Sprintf("Shoal's transport is %s.", r.Transports))
	}
	notes = append(notes, fmt.Sprintf("Shoal joins in %.1f ms and holds %.1f MiB of scratch per rank.", r.ShoalJoin, float64(r.ScratchBytes)/(1<<20)))
	if r.NCCLVersion != "" {
		notes = append(notes, fmt.Sprintf("NCCL %s joins in %.0f ms, and may use %s blocks per rank.", r.NCCLVersion, r.NCCLJoin, r.NCCLBlocks))
	}
	for _, name := range r.LeftOut {
		notes = append(notes, name+" is left out: it could not get its buffers.")
	}
	return notes
}
