package main

import (
	"cmp"
	"fmt"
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
	Floors       []floor          `json:"floors,omitempty"`
	LeftOut      []string         `json:"left_out,omitempty"`
	Tables       []*contest.Table `json:"tables"`
}

// floor is the time to read every rank's input and write its output at the copy rate.
type floor struct {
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
	i := largest(workloads)
	w := workloads[i]
	if w.Collective.Rooted() { // where some buffers go unused
		return
	}
	input, output := w.BufferBytes()
	f := floor{mode, w.Bytes(), float64(w.Ranks*(input+output)) / r.CopyRate / 1e3, map[string]float64{}}
	for _, series := range table.Series {
		f.Shares[series.Name] = f.Microseconds / series.Points[i].Microseconds
	}
	r.Floors = append(r.Floors, f)
}

func (r *result) notes() []string {
	notes := []string{
		fmt.Sprintf("All ranks share one %s: this says nothing about links between GPUs.", r.GPU),
		fmt.Sprintf("Copy rate %.0f GB/s, read plus written.", r.CopyRate),
	}
	for _, f := range r.Floors {
		var shares []string
		for _, name := range allContenders {
			if share, ran := f.Shares[name]; ran {
				shares = append(shares, fmt.Sprintf("%s %.1f%%", name, 100*share))
			}
		}
		notes = append(notes, fmt.Sprintf("Share of the copy floor (%.0f µs) at %s, %s: %s.",
			f.Microseconds, bench.FormatSize(f.Bytes), f.Mode, strings.Join(shares, ", ")))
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
