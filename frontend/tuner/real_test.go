package tuner_test

import (
	"regexp"
	"strings"
	"testing"

	"github.com/shoal/shoal/internal/ncclplugin/nccltest"
)

func TestRealNCCLFollowsTheRules(t *testing.T) {
	nccl, library := nccltest.Find(t), plugin(t)
	// NCCL would make none of these choices by itself.
	useRules(t, "allreduce,0,1K,tree,simple,-1,1,2\nallreduce,0,1M,ring,simple,2,1,2\nallreduce,0,16M,tree,ll,-1,1,2\n")
	sizes := []int{1 << 10, 64 << 10, 16 << 20}
	own := regexp.MustCompile(`AllReduce: \d+ Bytes -> Algo (\w+) proto (\w+)`)
	choices := func(plugin string) (all string) {
		log := nccl.AllReduce(t, sizes, "NCCL_DEBUG_SUBSYS=TUNING", "NCCL_TUNER_PLUGIN="+plugin)
		for line := range strings.Lines(log) {
			m := own.FindStringSubmatch(line)
			if m != nil {
				all += strings.ToLower(m[1]+"/"+m[2]) + " "
			}
			if m != nil || strings.Contains(line, "TUNER") {
				t.Log(strings.TrimSpace(line))
			}
		}
		if all == "" {
			t.Fatalf("NCCL logs no choice:\n%s", log)
		}
		return all
	}
	const want = "tree/simple ring/simple tree/ll "
	if tuned, untuned := choices(library), choices("none"); tuned != want || untuned == want {
		t.Errorf("NCCL chose %swith the plugin, and %swithout; want %s", tuned, untuned, want)
	}
}
