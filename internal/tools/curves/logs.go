package curves

import (
	"cmp"
	"fmt"
	"maps"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/textfile"
	"github.com/shoal/shoal/internal/tools/benchlog"
	"github.com/shoal/shoal/internal/tune/rules"
)

// A time this far above its in-place twin is a hiccup.
const spike = 1.5

// Given is what the user says about runs. Zero, and benchlog.Unknown, say nothing.
type Given struct {
	Collective   plan.Collective
	Nodes, Ranks int
}

// samples holds the times of each candidate at each size.
type samples map[rules.Choice]map[int][]float64

// FromRuns returns a set for each collective and communicator. Repeated runs count by their median.
func FromRuns(runs []benchlog.Run, given Given) ([]Set, error) {
	var sets []Set
	var gathered []samples
	var firsts []benchlog.Run
	for _, run := range runs {
		set, err := describe(run, given)
		if err != nil {
			return nil, textfile.Errorf(run.Path, run.Line, "%w", err)
		}
		i := slices.IndexFunc(sets, func(s Set) bool { return s.Title() == set.Title() })
		if i < 0 {
			i, sets, gathered, firsts = len(sets), append(sets, set), append(gathered, samples{}), append(firsts, run)
		}
		if first := firsts[i]; first.Shoal != run.Shoal {
			return nil, textfile.Errorf(run.Path, run.Line, "this run and that in %s time different libraries: tune each apart", first.Path)
		}
		for _, row := range run.Rows {
			if err := gathered[i].add(row, run.Path); err != nil {
				return nil, textfile.Errorf(run.Path, row.Line, "%w", err)
			}
		}
	}
	for i := range sets {
		if sets[i].fill(gathered[i]); len(sets[i].Sizes) == 0 {
			return nil, textfile.Errorf(firsts[i].Path, firsts[i].Line, "nothing to compare with for %s: give a log for each "+
				"setting of NCCL_ALGO and NCCL_PROTO, named like ring_ll128.log, over the same sizes and ranks", sets[i].Title())
		}
	}
	return sets, nil
}

// describe returns an empty set for a run.
func describe(run benchlog.Run, given Given) (Set, error) {
	s := Set{Collective: run.Collective, Nodes: cmp.Or(run.Hosts, given.Nodes, rules.Any), Ranks: cmp.Or(run.Ranks, given.Ranks, rules.Any)}
	if s.Collective == benchlog.Unknown {
		s.Collective = given.Collective
	}
	if s.Collective == benchlog.Unknown && run.Rows[0].Type == "" { // a table has no place to say
		s.Collective = plan.AllReduce
	}
	switch {
	case s.Collective == benchlog.Unknown:
		return s, fmt.Errorf("the collective is not stated: name it, as in shoal tune allreduce --from %s", run.Path)
	case s.Collective >= plan.Barrier:
		return s, fmt.Errorf("%v has no algorithm to choose: leave this run out", s.Collective)
	case given.Collective != benchlog.Unknown && s.Collective != given.Collective:
		return s, fmt.Errorf("this run times %v, not %v: leave it out, or name no collective", s.Collective, given.Collective)
	case given.Ranks != 0 && s.Ranks != given.Ranks:
		return s, fmt.Errorf("this run has %d ranks, not %d: leave it out, or drop --ranks", s.Ranks, given.Ranks)
	case given.Nodes != 0 && s.Nodes != given.Nodes:
		return s, fmt.Errorf("this run has %d nodes, not %d: leave it out, or drop --nodes", s.Nodes, given.Nodes)
	case run.InHostMemory():
		s.Device = rules.CPU
	case run.Shoal && run.Device != "":
		s.Device = rules.GPU
	}
	return s, nil
}

func (s samples) add(row benchlog.Row, path string) error {
	if row.Wrong > 0 {
		return fmt.Errorf("%d elements were wrong, so this choice is not safe to pick: leave the run out", row.Wrong)
	}
	choice, err := choiceOf(row, path)
	if err != nil {
		return err
	}
	if row.InPlace > 0 && row.Microseconds > spike*row.InPlace {
		row.Microseconds = row.InPlace
	}
	if s[choice] == nil {
		s[choice] = map[int][]float64{}
	}
	s[choice][row.Bytes] = append(s[choice][row.Bytes], row.Microseconds)
	return nil
}

var (
	algorithmInName = regexp.MustCompile(`(?:^|[^a-z])(dda[-_]?(?:flat|tree)|collnet[-_]?(?:direct|chain)|nvls(?:[-_]?tree)?|ring|tree|pat)(?:[^a-z]|ll|simple|$)`)
	protocolInName  = regexp.MustCompile(`(?:^|[^a-z]|ring|tree)(ll[-_]?128|ll|simple)(?:[^a-z]|$)`)
	defaultInName   = regexp.MustCompile(`(?:^|[^a-z])(?:default|auto|baseline)(?:[^a-z]|$)`)
)

// choiceOf takes what the row does not state from the name of its file, or else of the file's folder.
func choiceOf(row benchlog.Row, path string) (choice rules.Choice, err error) {
	names := []string{strings.ToLower(filepath.Base(path))}
	if !defaultInName.MatchString(names[0]) {
		names = append(names, strings.ToLower(filepath.Base(filepath.Dir(path))))
	}
	if row.Algorithm == "" {
		row.Algorithm, err = namedIn(names, algorithmInName)
	}
	if row.Protocol == "" && err == nil {
		row.Protocol, err = namedIn(names, protocolInName)
	}
	if err != nil {
		return choice, err
	}
	if choice.Algorithm, err = rules.ParseAlgorithm(row.Algorithm); err == nil {
		choice.Protocol, err = plan.ParseProtocol(row.Protocol)
	}
	if err != nil {
		return choice, fmt.Errorf("a run must force at most one algorithm and one protocol: %w", err)
	}
	return choice, nil
}

// namedIn returns what the pattern finds in the first name that it matches.
func namedIn(names []string, pattern *regexp.Regexp) (string, error) {
	for _, name := range names {
		at := pattern.FindStringSubmatchIndex(name)
		if at == nil {
			continue
		}
		found := name[at[2]:at[3]]
		if other := pattern.FindStringSubmatch(name[at[3]:]); other != nil && other[1] != found {
			return "", fmt.Errorf("%q names both %s and %s: name the log for its own run, like ring_ll128.log or default.log", name, found, other[1])
		}
		return found, nil
	}
	return "auto", nil
}

// fill keeps the sizes at which there is something to compare.
func (s *Set) fill(all samples) {
	var sizes []int
	for choice, times := range all {
		sizes, s.Curves = slices.AppendSeq(sizes, maps.Keys(times)), append(s.Curves, Curve{Choice: choice})
	}
	slices.Sort(sizes)
	slices.SortFunc(s.Curves, func(a, b Curve) int {
		return cmp.Or(cmp.Compare(a.Choice.Algorithm, b.Choice.Algorithm), cmp.Compare(a.Choice.Protocol, b.Choice.Protocol))
	})
	sizes = slices.Compact(sizes)
	dense := make([][]float64, len(s.Curves))
	for i, curve := range s.Curves {
		dense[i] = interpolate(all[curve.Choice], sizes)
	}
	for at, size := range sizes {
		known := 0
		for i := range dense {
			if dense[i][at] > 0 {
				known++
			}
		}
		if known < 2 {
			continue
		}
		s.Sizes = append(s.Sizes, size)
		for i := range dense {
			s.Curves[i].Microseconds = append(s.Curves[i].Microseconds, dense[i][at])
		}
	}
}

// interpolate lets sweeps with different steps be compared. It gives 0 outside the measured range.
func interpolate(times map[int][]float64, sizes []int) []float64 {
	measured, dense := slices.Sorted(maps.Keys(times)), make([]float64, len(sizes))
	for at, size := range sizes {
		if i, found := slices.BinarySearch(measured, size); found {
			dense[at] = Median(times[size])
		} else if i > 0 && i < len(measured) {
			low, high := measured[i-1], measured[i]
			share := float64(size-low) / float64(high-low)
			dense[at] = (1-share)*Median(times[low]) + share*Median(times[high])
		}
	}
	return dense
}
