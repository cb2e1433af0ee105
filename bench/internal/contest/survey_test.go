package contest

import (
	"math"
	"reflect"
	"strings"
	"testing"
)

func wideSpace(seed uint64) Space {
	return Space{
		Seed: seed, Cases: 240, Ranks: []int{2, 3, 8}, Kinds: append(Collectives(), GroupedSends, UniformGroup, MixedGroup),
		Types: []string{"int8", "float64"}, Ops: []string{"sum", "avg"}, GroupCalls: []int{2, 32},
		Smallest: "8", Largest: "16M", Footprint: 32 << 20,
	}
}

func TestCasesFollowTheSeedAndCoverTheSpace(t *testing.T) {
	cases, err := wideSpace(1).Draw()
	again, _ := wideSpace(1).Draw()
	other, _ := wideSpace(2).Draw()
	if err != nil || !reflect.DeepEqual(cases, again) || reflect.DeepEqual(cases, other) {
		t.Fatalf("the cases do not follow the seed: %v", err)
	}
	seen := map[string]int{}
	for _, c := range cases {
		seen[c.Kind]++
		seen[sizeClass(c)]++
		if c.Bytes() < 1 || c.Bytes() > 16<<20 || c.Bytes()*c.Buffers > 32<<20 {
			t.Errorf("%v is outside the space", c)
		}
	}
	if len(seen) != 15 || seen["gather"] != 20 {
		t.Errorf("got %v", seen)
	}
	narrowed := wideSpace(1)
	narrowed.Only = []int{cases[7].Number}
	if only, _ := narrowed.Draw(); !reflect.DeepEqual(only, cases[7:8]) {
		t.Errorf("got %v, want %v", only, cases[7])
	}
	narrowed.Kinds = []string{"barrier"}
	if _, err := narrowed.Draw(); err == nil {
		t.Error("an unknown kind was accepted")
	}
}

func TestSurveyPutsTheWorstFirst(t *testing.T) {
	cases, _ := wideSpace(1).Draw()
	var survey Survey
	for i, theirs := range []float64{8, 0.5} {
		table := &Table{Series: []*Series{scripted("own", []float64{1}), scripted("a", []float64{9}), scripted("b", []float64{theirs})}}
		if err := table.Alternate(1); err != nil {
			t.Fatal(err)
		}
		table.Series[0].Points[0].Wrong = int64(i)
		survey.Add(cases[i], table)
	}
	var text strings.Builder
	report := Report{To: &text}
	report.AddSurvey(&survey)
	all := survey.Means[0]
	if math.Abs(all.GeometricMean-2) > 1e-9 || all.Behind != 1 || report.Err() == nil ||
		!strings.HasPrefix(strings.Split(text.String(), "\n")[2], "  0.50x  1.00 WRONG") {
		t.Errorf("got %+v and %v:\n%s", all, report.Err(), &text)
	}
}
