package test

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"testing"

	"github.com/shoal/shoal"
	"github.com/shoal/shoal/internal/plan"
)

func writeRules(t *testing.T, text string) string {
	path := filepath.Join(t.TempDir(), "rules.conf")
	must(t, os.WriteFile(path, []byte(text), 0o600))
	return path
}

func TestRuleFilesDriveBothEngines(t *testing.T) {
	t.Setenv("NCCL_TUNER_CONFIG_FILE", writeRules(t, "allreduce,0,1K,tree,ll,-1,1,3\nallreduce,0,-1,dda-tree,ll,-1,-1,-1\n"))
	bothEngines(t, func(t *testing.T, e engine) {
		w := newWorld(t, e, 3)
		for count, want := range map[int]string{256: "tree ll", 257: "dda-tree ll"} {
			choice := w.run(t, trial{Collective: plan.AllReduce, Type: shoal.Int32, Count: count}).choice
			if got := fmt.Sprint(choice.Algorithm, choice.Protocol); got != want {
				t.Errorf("%d elements ran as %s, want %s", count, got, want)
			}
		}
	})
}

func TestABadRuleFileFailsAtInit(t *testing.T) {
	t.Setenv("SHOAL_TUNER_CONFIG_FILE", writeRules(t, "# ours\nallreduce,0,1K,tre,ll,-1,1,3\n"))
	_, err := shoal.Local(background, 2)
	wantText(t, err, "SHOAL_TUNER_CONFIG_FILE", "rules.conf:2", `"tre"`)
}

func TestRanksWithDifferentRulesFailAtInit(t *testing.T) {
	job := fmt.Sprintf("%032x", rand.Uint64())
	var ranks []*process
	for rank, algorithm := range []string{"ring", "tree"} {
		ranks = append(ranks, joiner.start(t, nil, "SHOAL_JOB="+job, "WORLD_SIZE=2", "LOCAL_WORLD_SIZE=2",
			fmt.Sprint("RANK=", rank), "MASTER_ADDR=127.0.0.1", "MASTER_PORT=29500",
			"SHOAL_TUNER_CONFIG_FILE="+writeRules(t, "allreduce,0,1K,"+algorithm+",ll,-1,-1,-1")))
	}
	for _, p := range ranks {
		wantText(t, errors.New(hear[string](p)), "NCCL_TUNER_CONFIG_FILE", "rank 1")
		p.finish()
	}
}
