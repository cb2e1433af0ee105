package plugin_test

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/shoal/shoal/internal/ncclplugin/nccltest"
	"github.com/shoal/shoal/internal/net/plugin/plugintest"
)

// The other tests hold Shoal to the test plugin's layouts, and this one holds those to NCCL's. The plugin checks the
// arguments. NCCL's topology file shows the early properties, and it refuses a longest message of zero, which is what
// it would read if the later ones were out of place.
func TestRealNCCLRunsOnEveryVersion(t *testing.T) {
	nccl := nccltest.Find(t)
	eachVersion(t, func(t *testing.T, version int) {
		t.Parallel()
		const largest = 8 << 20
		p, dump := plugintest.Build(t, version, "LENIENT=1"), filepath.Join(t.TempDir(), "topology.xml")
		log := nccl.AllReduce(t, []int{1 << 10, 700_004, largest}, "NCCL_NET_PLUGIN="+p.Path, "NCCL_NET=Loopback",
			"NCCL_HOSTID=host{rank}", "NCCL_MNNVL_ENABLE=0", "NCCL_PROTO=Simple", "NCCL_TOPO_DUMP_FILE="+dump,
			"NCCL_DEBUG_SUBSYS=INIT,NET,ENV")
		for _, want := range []string{fmt.Sprintf("Loaded net plugin Loopback (v%d)", version), "via NET/Loopback/0"} {
			if !strings.Contains(log, want) {
				t.Errorf("NCCL's log lacks %q", want)
			}
		}
		if p.Count("received") < 2*largest || p.Count("again") == 0 {
			t.Errorf("the plugin delivered %d bytes, and said to call again %d times", p.Count("received"), p.Count("again"))
		}
		topology, err := os.ReadFile(dump)
		must(t, err)
		described := regexp.MustCompile(`<net [^>]*name="loop0"[^>]*>`).Find(topology)
		for _, want := range []string{`guid="0xabc0"`, `speed="400000"`, `port="3"`, `latency="7`, `maxconn="4321"`, `gdr="0"`} {
			if !strings.Contains(string(described), want) {
				t.Errorf("NCCL's adapter lacks %s:\n%s", want, topology)
			}
		}
		t.Logf("%d bytes were delivered over %s", p.Count("received"), described)
	})
}
