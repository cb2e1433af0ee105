package config

import (
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/shoal/shoal/internal/debuglog"
	"github.com/shoal/shoal/internal/plan"
)

// withFiles makes a folder that serves as both the home and /etc.
func withFiles(t *testing.T, files map[string]string) string {
	dir, before := t.TempDir(), systemConfDir
	systemConfDir = dir
	t.Cleanup(func() { systemConfDir = before })
	for name, text := range files {
		if err := os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	return dir
}

func warnings(r Review) (texts []string) {
	for _, remark := range r.Remarks {
		if remark.Kind >= Ignored {
			texts = append(texts, remark.Text+": "+remark.Fix)
		}
	}
	return texts
}

func TestEnvironmentBeatsFilesWhichBeatTheProgram(t *testing.T) {
	dir := withFiles(t, map[string]string{
		".nccl.conf": "SHOAL_HOSTID=home\nNCCL_MAX_CTAS=1\nNCCL_MAX_CTAS=2\n", ".rccl.conf": "NCCL_IB_TC=3",
		"nccl.conf": "SHOAL_MAX_BLOCKS=9\nNCCL_IB_GID_INDEX=4", "rccl.conf": "NCCL_IB_HCA=x", "other": "NCCL_IB_TC=5",
	})
	c := survey([]string{"HOME=" + dir, "RCCL_HOSTID=env"}, map[string]string{"SHOAL_MAX_BLOCKS": "7", "SHOAL_TIMEOUT": "1s"}).Config
	if c.HostID != "env" || c.MaxBlocks != 2 || c.IBTrafficClass != "3" || c.IBGIDIndex != "4" || c.IBHCA != "x" || c.Timeout != time.Second {
		t.Errorf("got %+v", c)
	}
	c = Examine([]string{"HOME=" + dir, "NCCL_CONF_FILE=" + dir + "/other"}).Config
	if c.HostID != "" || c.MaxBlocks != 9 || c.IBTrafficClass != "5" {
		t.Errorf("a named file must replace only those at home: got %+v", c)
	}
}

func TestConfFilesAsPeopleSaveThem(t *testing.T) {
	for _, text := range []string{
		"NCCL_HOSTID=a b#c", "\ufeff# site\r\n\r\n  NCCL_HOSTID = a b#c  \r\n", `export NCCL_HOSTID="a b#c" # why`,
		"NCCL_HOSTID='a b#c'", "NCCL_HOSTID=a b#c\t# why\nNCCL_ALGO= # none",
	} {
		withFiles(t, map[string]string{"nccl.conf": text})
		if r := Examine(nil); r.Config.HostID != "a b#c" || r.Problems != nil || warnings(r) != nil {
			t.Errorf("%q: got %q, %v, %v", text, r.Config.HostID, r.Problems, warnings(r))
		}
	}
	withFiles(t, map[string]string{"nccl.conf": "NCCL_SOCKET_IFNAME==eth0\nNCCL_DEBUG INFO\nNCCL_HOSTID=\"open\nNCCL_ALGO=rnig"})
	r := Examine([]string{"NCCL_CONF_FILE=/no/such"})
	said := fmt.Sprint(warnings(r), r.Problems)
	for _, want := range []string{"/no/such", "nccl.conf:2 is ignored", "nccl.conf:3 is ignored", `nccl.conf:4): `} {
		if !strings.Contains(said, want) || r.Config.SocketIfname != "=eth0" {
			t.Errorf("got %s and %q, want %q", said, r.Config.SocketIfname, want)
		}
	}
}

func TestWhatClustersSetBreaksNothing(t *testing.T) {
	withFiles(t, nil)
	r := Examine(strings.Fields(`NCCL_NET=IB NCCL_ALGO=^NVLS NCCL_PROTO=Simple,LL128 NCCL_MAX_NCHANNELS=112 NCCL_MIN_NCHANNELS=32
		NCCL_IB_DISABLE=0 NCCL_BUFFSIZE=8388608 NCCL_IB_HCA==mlx5_0:1,mlx5_1 NCCL_IB_GID_INDEX=3 NCCL_IB_TC=106 NCCL_IB_SL=0
		NCCL_IB_TIMEOUT=22 NCCL_SOCKET_IFNAME=^docker0,lo NCCL_P2P_LEVEL=NVL NCCL_NET_GDR_LEVEL=PHB NCCL_CROSS_NIC=0 NCCL_DEBUG=WARN
		NCCL_DEBUG_SUBSYS=INIT,NET,NEWER NCCL_NVLS_ENABLE=0 NCCL_CUMEM_ENABLE=0 NCCL_NET_PLUGIN=none NCCL_VERSION=2.21.5-1
		NCCL_ASYNC_ERROR_HANDLING=1 NCCL_TIMEOUT=1800 NCCL_FASTRAK_NUM_FLOWS=2 RCCL_MSCCLPP_ENABLE=0 RCCL_P2P_BATCH_ENABLE=1
		NCCL_HOME=/usr NCCL_TESTS_DEVICE=0 HCCL_ALGO=x TORCH_NCCL_DEBUG=1 SHOAL_TEST_SEED=1 SHOAL_TOOLS=/x SHOAL_JOB=1`))
	if c := r.Config; r.Problems != nil || warnings(r) != nil || c.Net != VerbsIfAble || c.P2PDisable || c.Algorithms.Restricts(plan.AllReduce) {
		t.Errorf("got %v, %v, %+v", r.Problems, warnings(r), c)
	}
	for variable, want := range map[string]string{
		"NCCL_DEBUG=1": "trace", "NCCL_MAX_CTAS=-1": "whole number",
		"NCCL_DEBUG_SUBSYS=INTI": "INIT", "NCCL_SOCKET_FAMILY=IPv4": "AF_INET",
	} {
		r := Examine([]string{variable})
		if c := r.Config; r.Problems != nil || !strings.Contains(fmt.Sprint(warnings(r)), want) || c.Net != AnyNetwork || c.Debug != slog.LevelWarn {
			t.Errorf("%s: got %v, %v", variable, r.Problems, warnings(r))
		}
	}
	if c := mustLoad(t, "NCCL_NET=IB", "NCCL_IB_DISABLE=1", "NCCL_P2P_LEVEL=0"); c.Net != TCP || !c.P2PDisable {
		t.Errorf("got %+v", c)
	}
}

func TestInterfaceMarksMayBeRepeated(t *testing.T) {
	for _, text := range []string{"^lo,^docker", "^=lo, ^=docker0", "=eth1,=eth0"} {
		if f, err := ParseInterfaceFilter(text); err != nil || !f.Selects("eth0") || f.Selects("lo") || f.Selects("docker0") {
			t.Errorf("%s: got %+v, %v", text, f, err)
		}
	}
}

func TestTyposAreNamed(t *testing.T) {
	withFiles(t, nil)
	for typo, meant := range map[string]string{
		"NCCL_DEGUB": "NCCL_DEBUG", "NCCL_DEBGU": "NCCL_DEBUG", "NCLL_DEBUG": "NCCL_DEBUG", "nccl_debug": "NCCL_DEBUG",
		"NCCL_SOCKET_IFNAMES": "NCCL_SOCKET_IFNAME", "NCCL_SOCKET_IF_NAME": "NCCL_SOCKET_IFNAME", "NCCL_DISABLE_P2P": "NCCL_P2P_DISABLE",
		"NCCL_BUFFERSIZE": "NCCL_BUFFSIZE", "RCCL_MSCL_ENABLE": "RCCL_MSCCL_ENABLE", "SHOAL_TIMOUT": "SHOAL_TIMEOUT",
		"SHOAL_MAX_CTAS": "SHOAL_MAX_BLOCKS", "NCCL_ALOG": "NCCL_ALGO", "NCCL_PROTOCOL": "NCCL_PROTO", "NCCL_ALGORITHM": "NCCL_ALGO",
	} {
		if said := warnings(Examine([]string{typo + "=1"})); len(said) != 1 || !strings.HasSuffix(said[0], "did you mean "+meant+"?") {
			t.Errorf("%s: got %v, want %s", typo, said, meant)
		}
	}
}

// logFor returns what two loads of the settings and then use write.
func logFor(t *testing.T, use func(*slog.Logger), variables ...string) string {
	file := filepath.Join(withFiles(t, nil), "log.%p.100%%")
	Environ = func() []string { return append(variables, "NCCL_DEBUG_FILE="+file) }
	defer func() { Environ = os.Environ }()
	logged.Clear()
	for range 2 {
		c, err := Load()
		if err != nil {
			t.Fatal(err)
		}
		use(c.Logger())
	}
	text, _ := os.ReadFile(filepath.Join(filepath.Dir(file), fmt.Sprintf("log.%d.100%%", os.Getpid())))
	return string(text)
}

func TestRemarksAreLoggedOnce(t *testing.T) {
	variables := []string{"NCCL_BUFFSIZE=1", "NCCL_ALOG=ring", "SHOAL_SECRET=hunter2", "NCCL_PROTO=LL", "SHOAL_PROTO=simple", "NCCL_IB_HCA=a",
		"NCCL_NET=Socket"}
	text := logFor(t, debuglog.Announce, append(variables, "NCCL_DEBUG=INFO")...)
	for _, want := range []string{
		`[^ :]+:\d+:\d+ \[0\] NCCL INFO NCCL_BUFFSIZE has no effect on Shoal`,
		`\[[-0-9]+ [0-9:]+\] [^ :]+:\d+:\d+ \[0\] \w+\.go:\d+ NCCL WARN NCCL_ALOG is unknown.*NCCL_ALGO\?`,
		`.* INFO SHOAL_PROTO set by environment to simple`, `.* INFO NCCL_PROTO="LL" has no effect: SHOAL_PROTO .*`,
		`.* INFO NCCL_IB_HCA="a" has no effect .*unset NCCL_NET.*`, `NCCL version 2\.31\.2\+shoal`,
	} {
		if len(regexp.MustCompile("(?m)^"+want+"$").FindAllString(text, -1)) != 1 || strings.Contains(text, "hunter2") {
			t.Errorf("want one line %s in\n%s", want, text)
		}
	}
	if text := logFor(t, debuglog.Announce, variables...); strings.Count(text, "\n") != 1 || !strings.Contains(text, "NCCL_ALOG") {
		t.Errorf("want only the typo by default, got\n%s", text)
	}
}

func TestSubsystemsSelectLines(t *testing.T) {
	for subsystems, want := range map[string]string{
		"": "both init warn", "tuning": "tuning warn", "NET": "both warn", "^INIT,ENV": "both tuning warn", "ALL": "both init tuning warn",
	} {
		text := logFor(t, func(log *slog.Logger) {
			log.Info("<init>")
			log.Debug("<trace>")
			log.Info("<tuning>", "subsystem", "TUNING")
			log.With("subsystem", "INIT,NET").Info("<both>")
			log.Warn("<warn>", "subsystem", "COLL")
		}, "NCCL_DEBUG=INFO", "NCCL_DEBUG_SUBSYS="+subsystems)
		var got []string
		for _, match := range regexp.MustCompile(`<(\w+)>`).FindAllStringSubmatch(text, -1) {
			got = append(got, match[1])
		}
		slices.Sort(got)
		if strings.Join(slices.Compact(got), " ") != want {
			t.Errorf("%q: got %v, want %s", subsystems, got, want)
		}
	}
}
