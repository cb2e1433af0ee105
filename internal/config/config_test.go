package config

import (
	"log/slog"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/shoal/shoal/internal/plan"
)

func load(variables ...string) (*Config, error) {
	return LoadFrom(func(name string) (string, bool) {
		for _, variable := range variables {
			if value, ok := strings.CutPrefix(variable, name+"="); ok {
				return value, true
			}
		}
		return "", false
	})
}

func mustLoad(t *testing.T, variables ...string) *Config {
	t.Helper()
	c, err := load(variables...)
	if err != nil {
		t.Fatal(err)
	}
	return c
}

func TestDefaults(t *testing.T) {
	c := mustLoad(t, "HOME=/home/me", "SHOAL_TIMEOUT=")
	if c.Timeout != 10*time.Minute || c.PeerTimeout != time.Minute || !c.MSCCLEnable || c.Debug != slog.LevelWarn ||
		c.CacheDir != "/home/me/.cache/shoal" || c.Algorithms.Restricts(plan.AllReduce) {
		t.Errorf("got %+v", c)
	}
}

func TestValuesAndAliases(t *testing.T) {
	c := mustLoad(t, "NCCL_MAX_NCHANNELS=20", "NCCL_MAX_CTAS=0x10", "SHOAL_SHM_DISABLE=off", "NCCL_SHM_DISABLE=1",
		"RCCL_MSCCL_ENABLE=0", "MSCCL_XML_FILES=a.xml::./b.xml", "SHOAL_SOCKET_FAMILY=af_inet6", "NCCL_DEBUG=INFO", "SHOAL_PEER_TIMEOUT=0")
	if c.MaxBlocks != 16 || c.SHMDisable || c.MSCCLEnable || !slices.Equal(c.MSCCLFiles, []string{"a.xml", "b.xml"}) ||
		c.SocketFamily != IPv6 || c.Debug != slog.LevelInfo || c.PeerTimeout != 0 || c.Spelling("SHOAL_MAX_BLOCKS") != "NCCL_MAX_CTAS" {
		t.Errorf("got %+v", c)
	}
}

func TestBadValuesNameTheVariableAndTheRemedy(t *testing.T) {
	for variable, remedy := range map[string]string{
		"SHOAL_TIMEOUT=30": "30s", "SHOAL_PEER_TIMEOUT=-1s": "30s",
		"SHOAL_MAX_BLOCKS=-1": "whole number", "SHOAL_P2P_DISABLE=maybe": "0 or 1", "SHOAL_SIMD=sse": "avx2",
		"NCCL_COMM_ID=::1:80": "[ipv6]:port", "SHOAL_COMM_ID=host:0": "65535", "SHOAL_DEBUG=loud": "trace",
		"SHOAL_SOCKET_IFNAME=eth,^lo": "at the start", "SHOAL_SOCKET_IFNAME=^": "prefixes",
		"NCCL_ALGO=rnig": "dda-flat", "NCCL_ALGO=ring;tree": "first entry", "NCCL_ALGO=scan:ring": "allreduce",
		"SHOAL_PROTO=allreduce:": "names nothing", "NCCL_PROTO=NVLS": "ll128",
		"SHOAL_IB_GID_INDEX=3,6": "0 to 255", "SHOAL_IB_TC=362": "0 to 255", "SHOAL_NET=gIB": "tcp", "SHOAL_COMM_ID=host": "65535",
		"SHOAL_TOPO_DUMP_FILE_RANK=-2": "whole number", "SHOAL_ALGO=allreduce:ring:tree": "unknown", "NCCL_COMM_ID=[::1": "[ipv6]:port",
	} {
		name, _, _ := strings.Cut(variable, "=")
		if _, err := load(variable); err == nil || !strings.HasPrefix(err.Error(), name+"=") || !strings.Contains(err.Error(), remedy) {
			t.Errorf("%s: got %v, want a mention of %q", variable, err, remedy)
		}
	}
}

func TestAlgorithmSyntax(t *testing.T) {
	for text, want := range map[string]string{
		"Ring":                              "ring",
		" TREE , dda_flat ;":                "dda-flat,tree",
		"^Ring,PAT":                         "dda-flat,dda-tree,tree,msccl,rail",
		"NVLS,CollNetDirect":                "auto",
		"^NVLSTree":                         "auto",
		"AllReduce:ring":                    "auto;allreduce:ring",
		"ring;alltoall:^ring;alltoall:auto": "ring;alltoall:auto",
	} {
		if got := mustLoad(t, "NCCL_ALGO="+text).Algorithms.String(); got != want {
			t.Errorf("%q: got %q, want %q", text, got, want)
		}
	}
	p := mustLoad(t, "NCCL_PROTO=broadcast:^LL128").Protocols
	if p.Allows(plan.Broadcast, plan.LL128) || !p.Allows(plan.Broadcast, plan.LL) || !p.Restricts(plan.Broadcast) ||
		p.Restricts(plan.Reduce) || p.Source != "NCCL_PROTO=broadcast:^LL128" {
		t.Errorf("got %v from %s", p, p.Source)
	}
}

func FuzzAlgorithmsKeepTheirMeaning(f *testing.F) {
	f.Add("^ring;recv:tree,msccl;reduce:nvls")
	f.Fuzz(func(t *testing.T, text string) {
		if first, err := algorithms.parse(text); err == nil {
			if second, err := algorithms.parse(first.String()); err != nil || second != first {
				t.Errorf("%q became %q, then %q, %v", text, first, second, err)
			}
		}
	})
}

func TestDisagreement(t *testing.T) {
	first := mustLoad(t, "NCCL_PROTO=LL,Simple", "SHOAL_SECRET=a", "SHOAL_TIMEOUT=1s").Shared()
	alike := mustLoad(t, "SHOAL_PROTO=^ll128", "SHOAL_DETERMINISTIC=no").Shared()
	if err := Disagreement([][]Value{first, alike}); err != nil {
		t.Error(err)
	}
	const want = `SHOAL_PROTO (or NCCL_PROTO) is "ll,simple" on rank 0 but "auto" on rank 2`
	if err := Disagreement([][]Value{first, alike, Default().Shared()}); err == nil || !strings.Contains(err.Error(), want) {
		t.Errorf("got %v, want %s", err, want)
	}
}

func TestManualIsCurrent(t *testing.T) {
	page, err := os.ReadFile("../../docs/settings.md")
	if err != nil {
		t.Fatal(err)
	}
	if fresh, err := WithTable(string(page)); err != nil || fresh != string(page) {
		t.Errorf("docs/settings.md is stale: run go generate ./internal/config (%v)", err)
	}
}
