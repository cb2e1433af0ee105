package test

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/shoal/shoal"
	"github.com/shoal/shoal/internal/memory"
	"github.com/shoal/shoal/internal/oracle"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/plan/msccl"
	"github.com/shoal/shoal/internal/reduce"
)

func sharedMSCCL(t *testing.T) string {
	dir := filepath.Join("..", "..", "shared", "data", "msccl")
	if override := os.Getenv("SHOAL_TEST_MSCCL"); override != "" {
		dir = override
	}
	if _, err := os.Stat(dir); err != nil {
		t.Skipf("no published MSCCL files: %v", err)
	}
	return dir
}

// fitting returns a trial of the smallest size that a file serves.
func fitting(t *testing.T, file *msccl.Algorithm, kind shoal.Type) trial {
	c, ranks, slices := file.Plan.Collective, len(file.Plan.Programs), file.Plan.Programs[0].ChunksPerPart
	for count := slices; count < defaultMemory; count += slices {
		if file.Fits(c, ranks, 0, count, kind.Size()) {
			return trial{Collective: c, Type: kind, Count: count, Algorithm: shoal.MSCCL}
		}
	}
	t.Fatalf("%s serves no size", file.Path)
	return trial{}
}

func TestPublishedMSCCLFiles(t *testing.T) {
	paths, err := msccl.InDir(sharedMSCCL(t))
	must(t, err)
	if len(paths) == 0 {
		t.Fatal("the folder has no files")
	}
	bothEngines(t, func(t *testing.T, e engine) {
		for _, path := range paths {
			t.Run(filepath.Base(path), func(t *testing.T) {
				t.Setenv("MSCCL_XML_FILES", path)
				file, err := msccl.Open(path)
				must(t, err)
				w := newWorld(t, e, len(file.Plan.Programs))
				for i, kind := range []shoal.Type{shoal.Float32, shoal.Int8} {
					tr := fitting(t, file, kind)
					tr.InPlace, tr.Protocol = []uint64{0xff, 0b10}[i], shoal.Protocol(3*i)
					o := w.run(t, tr)
					if o.choice.Algorithm != shoal.MSCCL || i == 0 && o.choice.Protocol != shoal.Protocol(file.Protocol) {
						t.Fatalf("ran as %v", o.choice)
					}
					for rank, program := range file.Plan.Programs {
						want, _ := program.Traffic(len(w.ranks), func(plan.Ref) int { return tr.Count / program.ChunksPerPart * kind.Size() })
						if fmt.Sprint(o.sent[rank]) != fmt.Sprint(want) {
							t.Fatalf("rank %d sent %v bytes, want %v", rank, o.sent[rank], want)
						}
					}
				}
			})
		}
	})
}

// choose returns how a float32 call runs under some settings.
func choose(t *testing.T, ranks int, tr trial, settings ...string) (choice shoal.Choice) {
	t.Run(strings.Join(settings, ","), func(t *testing.T) {
		for _, setting := range settings {
			name, value, _ := strings.Cut(setting, "=")
			t.Setenv(name, value)
		}
		tr.Type = shoal.Int32 // sums are exact in any order
		choice = newWorld(t, onHost, ranks).run(t, tr).choice
	})
	return choice
}

func TestSettingsAndOptionsChoose(t *testing.T) {
	large := trial{Collective: plan.AllReduce, Count: 1 << 16}
	pinned := trial{Collective: plan.AllReduce, Count: 9, Algorithm: shoal.DDATree, Protocol: shoal.LL128}
	for _, c := range []struct {
		trial    trial
		settings []string
		want     string
	}{
		{trial{Collective: plan.AllReduce, Count: 2}, nil, "{dda-flat simple}"},
		{large, nil, "{dda-tree simple}"},
		{large, []string{"NCCL_ALGO=Ring", "NCCL_PROTO=LL"}, "{ring ll}"},
		{large, []string{"SHOAL_ALGO=ring;allreduce:tree", "NCCL_PROTO=^LL,Simple"}, "{tree ll128}"},
		{large, []string{"NCCL_ALGO=^NVLS"}, "{dda-tree simple}"},
		{large, []string{"NCCL_ALGO=NVLS"}, "{dda-tree simple}"},
		{large, []string{"NCCL_ALGO=allreduce:ring,dda-tree", "SHOAL_DETERMINISTIC=1"}, "{dda-tree simple}"},
		{trial{Collective: plan.AllToAll, Count: 9}, []string{"NCCL_ALGO=Tree"}, "{dda-flat simple}"},
		{pinned, []string{"NCCL_ALGO=Ring", "NCCL_PROTO=Simple"}, "{dda-tree ll128}"},
	} {
		choice := choose(t, 3, c.trial, c.settings...)
		if got := fmt.Sprintf("{%v %v}", choice.Algorithm, choice.Protocol); got != c.want {
			t.Errorf("%v under %v ran as %s, want %s", c.trial.Collective, c.settings, got, c.want)
		}
	}
}

func TestSettingsSwitchMSCCLFiles(t *testing.T) {
	dir := sharedMSCCL(t)
	fits, odd := trial{Collective: plan.AllReduce, Count: 240}, trial{Collective: plan.AllReduce, Count: 241}
	pinned := trial{Collective: plan.AllReduce, Count: 240, Algorithm: shoal.Ring}
	asked := trial{Collective: plan.AllReduce, Count: 240, Algorithm: shoal.MSCCL}
	for _, c := range []struct {
		trial    trial
		settings []string
		want     bool
	}{
		{fits, []string{"MSCCL_ALGO_DIR=" + dir}, true},
		{fits, []string{"RCCL_MSCCL_ALGO_DIR=" + dir, "RCCL_MSCCL_ENABLE=1"}, true},
		{odd, []string{"MSCCL_ALGO_DIR=" + dir}, false},
		{pinned, []string{"MSCCL_ALGO_DIR=" + dir}, false},
		{fits, []string{"MSCCL_ALGO_DIR=" + dir, "NCCL_ALGO=Tree"}, false},
		{fits, []string{"MSCCL_ALGO_DIR=" + dir, "RCCL_MSCCL_ENABLE=0"}, false},
		{asked, []string{"MSCCL_ALGO_DIR=" + dir, "NCCL_ALGO=dda-flat"}, true},
		{asked, []string{"MSCCL_ALGO_DIR=" + dir, "NCCL_ALGO=dda-flat", "SHOAL_DETERMINISTIC=1"}, false},
		{fits, []string{"MSCCL_ALGO_DIR=" + dir, "NCCL_MSCCL_ENABLE=0"}, false},
	} {
		if got := choose(t, 4, c.trial, c.settings...); (got.Algorithm == shoal.MSCCL) != c.want {
			t.Errorf("%d elements under %v ran as %v", c.trial.Count, c.settings, got)
		}
	}

	t.Setenv("MSCCL_ALGO_DIR", dir)
	t.Setenv("SHOAL_DETERMINISTIC", "1")
	_, err := shoal.Local(background, 4)
	wantText(t, err, "SHOAL_DETERMINISTIC", "allreduce-4-")
}

func wantText(t *testing.T, err error, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if err == nil || !strings.Contains(err.Error(), part) {
			t.Errorf("error %q does not say %q", fmt.Sprint(err), part)
		}
	}
}

func TestDeterministicRefusesOtherOrders(t *testing.T) {
	t.Setenv("SHOAL_DETERMINISTIC", "1")
	m := newWorld(t, onHost, 1).ranks[0]
	b := shoal.Slice([]float32{1})
	wantText(t, m.AllReduce(background, b, b, shoal.Sum, shoal.WithAlgorithm(shoal.Ring)), "SHOAL_DETERMINISTIC", "ring")
	must(t, m.AllGather(background, b, b, shoal.WithAlgorithm(shoal.Ring)))

	t.Setenv("NCCL_ALGO", "Ring")
	_, err := shoal.Local(background, 2)
	wantText(t, err, "SHOAL_DETERMINISTIC", "NCCL_ALGO=Ring")
}

var joiner = defineRole("joiner", func() error {
	comm, err := shoal.Init(background)
	say(fmt.Sprint(err))
	return comm.Close()
})

func TestRanksWithDifferentSettingsFailAtInit(t *testing.T) {
	job := strings.Repeat("5e", 8) + fmt.Sprintf("%016x", rand.Uint64())
	var ranks []*process
	for rank, protocol := range []string{"LL,Simple", "^ll128", "Simple"} {
		ranks = append(ranks, joiner.start(t, nil, "SHOAL_JOB="+job, "WORLD_SIZE=3", "LOCAL_WORLD_SIZE=3",
			fmt.Sprint("RANK=", rank), "MASTER_ADDR=127.0.0.1", "MASTER_PORT=29500", "SHOAL_PROTO="+protocol))
	}
	for _, p := range ranks {
		wantText(t, errors.New(hear[string](p)), "PROTO", "rank 2")
		p.finish()
	}
}

// A batch's size must not change the bits of its rows.
func TestRowsGetTheSameBitsInAnyMessage(t *testing.T) {
	const columns, ranks = 5120, 4
	batches := []int{1, 16, 1664, 2048}
	rng := rand.New(rand.NewPCG(5, 6))
	inputs := make([][]byte, ranks)
	for rank := range inputs {
		values := make([]uint16, 2048*columns)
		for i := range values {
			values[i] = uint16(rng.Uint32())&0x83ff | 0x3c00 // over eight binades, so that every sum rounds
		}
		inputs[rank] = memory.Bytes(values)
	}
	firstRow := oracle.Reduce(reduce.BFloat16, reduce.Sum, [][]byte{
		inputs[0][:2*columns], inputs[1][:2*columns], inputs[2][:2*columns], inputs[3][:2*columns],
	})
	var longest []byte // of any run so far, on either engine
	bothEngines(t, func(t *testing.T, e engine) {
		w := newWorldWith(t, e, ranks, len(inputs[0]))
		for _, rows := range batches {
			results := make([][]byte, ranks)
			w.each(t, func(m *member) error {
				m.used = 0
				b := m.place(shoal.BFloat16, inputs[m.Rank()][:2*rows*columns])
				err := m.AllReduce(background, b, b, shoal.Sum)
				results[m.Rank()] = m.read(b)
				return err
			})
			if len(longest) == 0 {
				longest = firstRow
			}
			for _, result := range results {
				common := min(len(result), len(longest))
				must(t, sameBytes(result[:common], longest[:common]))
				if len(result) > len(longest) {
					longest = result
				}
			}
		}
	})
}
