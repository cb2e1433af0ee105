package curves

import (
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/tools/benchlog"
	"github.com/shoal/shoal/internal/tune/rules"
)

var nothing = Given{Collective: benchlog.Unknown}

// fromFiles takes pairs of a name and a text.
func fromFiles(t *testing.T, given Given, files ...string) ([]Set, error) {
	t.Helper()
	var runs []benchlog.Run
	for pair := range slices.Chunk(files, 2) {
		read, err := benchlog.Parse(pair[0], pair[1])
		if err != nil {
			t.Fatal(err)
		}
		runs = append(runs, read...)
	}
	return FromRuns(runs, given)
}

// logOf returns the log of an all-reduce on 4 ranks, from pairs of a size and a time.
func logOf(points ...float64) string {
	text := "# Rank 3 Pid 1 on a device 0 GPU\n"
	for p := range slices.Chunk(points, 2) {
		text += fmt.Sprintf("%.0f %.0f float sum -1 %.2f 0.00 0.00 0 %.2[3]f 0.00 0.00 0\n", p[0], p[0]/4, p[1])
	}
	return text
}

func wantRules(t *testing.T, want string, files ...string) {
	t.Helper()
	sets, err := fromFiles(t, nothing, files...)
	if err != nil {
		t.Fatal(err)
	}
	if got := fmt.Sprint(sets[0].Rules(sets[0].Pick(0.05))); got != "["+want+"]" {
		t.Errorf("got  %s\nwant [%s]", got, want)
	}
}

func TestRulesChangeWhereTheLinesCross(t *testing.T) {
	wantRules(t, "allreduce,0,2048,tree,ll,-1,1,4,-1,-1 allreduce,2049,5120,ring,simple,-1,1,4,-1,-1",
		"logs/Tree-LL.log", logOf(1024, 10, 5120, 50), "ring/all_reduce.txt", "NCCL_PROTO=Simple\n"+logOf(1024, 20, 5120, 20))
}

func TestTheDefaultNeedsNoRule(t *testing.T) {
	wantRules(t, "allreduce,4096,4096,nvls_tree,simple,-1,1,4,-1,-1",
		"allreduce.log", logOf(4096, 20, 8192, 20.2, 16384, 20), "nvls_tree_simple.log", logOf(4096, 10))
	wantRules(t, "", "allreduce.log", logOf(8, 20.2, 16, 20), "ring_ll.log", logOf(8, 20, 16, 25))
}

func TestOutliersAndMissingSizesMakeNoRule(t *testing.T) {
	const want = "allreduce,0,32,ring,ll,-1,1,4,-1,-1"
	steady, slower, spiked := logOf(8, 10, 16, 10, 32, 10), logOf(8, 12, 16, 12, 32, 12), logOf(8, 10, 16, 70, 32, 10)
	wantRules(t, want, "tree_ll", slower, "ring_ll.1", steady, "ring_ll.2", spiked, "ring_ll.3", steady)
	wantRules(t, want, "tree_ll", slower, "ring_ll", strings.Replace(spiked, "0 70.00", "0 10.00", 1))
	wantRules(t, want, "tree_ll", slower, "ring_ll", logOf(8, 10, 32, 10))
}

func TestNoiseIsNotChased(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 2))
	for range 100 {
		s := Set{Curves: []Curve{{Choice: rules.ChoiceAt(0)}, {Choice: rules.ChoiceAt(3)}, {Choice: rules.ChoiceAt(5)}}}
		for size := 8; size <= 1<<30; size *= 2 {
			s.Sizes = append(s.Sizes, size)
			for i, time := range []float64{10 + float64(size)/1e3, 10 + float64(size)/1e3, 30 + float64(size)/3e3} {
				s.Curves[i].Microseconds = append(s.Curves[i].Microseconds, time*(1+0.04*rng.Float64()))
			}
		}
		if got := s.Rules(s.Pick(0.05)); len(got) != 2 || got[0].MaxBytes < 16<<10 || got[0].MaxBytes >= 64<<10 {
			t.Fatalf("two lines that cross at 30000 bytes give %v", got)
		}
	}
}

func TestADefaultLogIgnoresItsFolder(t *testing.T) {
	choice, err := choiceOf(benchlog.Row{}, "ring_ll/default.log")
	if want, _ := choiceOf(benchlog.Row{}, "a.log"); err != nil || choice != want {
		t.Errorf("got %v and %v, want %v", choice, err, want)
	}
}

func TestRefusals(t *testing.T) {
	good := logOf(8, 10)
	for want, files := range map[string][]string{
		"a:2: nothing to compare":                     {"a", good, "b", good},
		"ring_ll:2: nothing to":                       {"ring_ll", good, "tree_ll", strings.Replace(good, "Rank 3", "Rank 7", 1)},
		"a:2: 5 elements were wrong":                  {"a", strings.Replace(good, " 0\n", " 5\n", 1)},
		`ring_vs_tree/a:2: "ring_vs_tree" names both`: {"ring_vs_tree/a", good},
		"a:3: a run must force":                       {"a", "NCCL_PROTO=^LL128\n" + good},
		"a:1: the collective is not":                  {"a", "32 2 float none -1 9.00 0.00 0.00 0 9.00 0.00 0.00 0"},
	} {
		if _, err := fromFiles(t, nothing, files...); err == nil || !strings.HasPrefix(err.Error(), want) {
			t.Errorf("got %v, want %s", err, want)
		}
	}
	for want, given := range map[string]Given{"not reduce": {Collective: plan.Reduce}, "not 8": {Ranks: 8}, "not 2": {Nodes: 2}} {
		if _, err := fromFiles(t, given, "a", good); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %s", err, want)
		}
	}
}

func TestPublishedCPXTable(t *testing.T) {
	runs, err := benchlog.Read("../../../../shared/data/logs/mi300x-cpx-64rank-allreduce-latency.csv")
	if os.IsNotExist(err) {
		t.Skip("the published table is absent:", err)
	}
	sets, err := FromRuns(runs, Given{Nodes: 1, Ranks: 64})
	if err != nil {
		t.Fatal(err)
	}
	s := sets[0]
	fitted := s.Rules(s.Pick(0.05))
	for at, size := range s.Sizes {
		i := slices.IndexFunc(fitted, func(r rules.Rule) bool { return r.Covers(plan.AllReduce, size) })
		if _, best := s.Best(at); i < 0 || s.Time(fitted[i].Choice, at) > 1.05*best {
			t.Errorf("%d bytes lose over 5%% under %v", size, fitted)
		}
	}
	builtIn, err := rules.Parse("CPX", rules.CPX)
	if fitted[len(fitted)-1].MaxBytes = rules.Unlimited; err != nil || fmt.Sprint(builtIn) != fmt.Sprint(fitted) {
		t.Errorf("the built-in rules are %v, %v; the table gives %v", builtIn, err, fitted)
	}
}
