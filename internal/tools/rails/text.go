package rails

import (
	"fmt"
	"slices"
	"strings"
	"text/tabwriter"
)

func (r *Result) host(index int) string {
	return fmt.Sprintf("%s (rank %d)", r.Hosts[index].Name, r.Hosts[index].Rank)
}

func (r *Result) adapter(index int) string {
	a := r.Adapters[index]
	return fmt.Sprintf("adapter %s of %s (rank %d, rail %d)", a.Name, r.Hosts[a.Host].Name, a.Rank, a.Rail)
}

func (r *Result) route(t Transfer) string {
	return fmt.Sprintf("the transfer from %s to %s", r.adapter(t.From), r.adapter(t.To))
}

// String has a line for each rail.
func (r *Result) String() string {
	if len(r.Transfers) == 0 {
		return fmt.Sprintf("%d hosts, and no transfer between them.\n", len(r.Hosts))
	}
	var text strings.Builder
	fmt.Fprintf(&text, "%d hosts over %s. Rates are in GB/s, each way.\n\n", len(r.Hosts), r.Hosts[0].Network)
	table := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "rail\tadapter\thosts\twith GPUDirect\tstated\tslowest\tmedian\tfastest\tfailed")
	for index, rail := range r.rails() {
		transfers := r.onRail(index)
		gbps, spread := rates(transfers), "-\t-\t-"
		if gbps != nil {
			spread = fmt.Sprintf("%.3g\t%.3g\t%.3g", gbps[0], gbps[len(gbps)/2], gbps[len(gbps)-1])
		}
		direct := slices.DeleteFunc(slices.Clone(rail), func(i int) bool { return r.Adapters[i].GPU == "" })
		fmt.Fprintf(table, "%d\t%s\t%d\t%d\t%.3g\t%s\t%d\n",
			index, r.Adapters[rail[0]].Name, len(rail), len(direct), r.stated(rail), spread, len(transfers)-len(gbps))
	}
	_ = table.Flush() // a Builder never fails
	return text.String()
}
