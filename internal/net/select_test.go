package net

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"strings"
	"sync"
	"testing"
	"testing/fstest"

	"github.com/shoal/shoal/internal/bootstrap"
	"github.com/shoal/shoal/internal/config"
	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/net/adapter"
	"github.com/shoal/shoal/internal/net/plugin"
	"github.com/shoal/shoal/internal/net/plugin/plugintest"
	"github.com/shoal/shoal/internal/net/verbs"
)

// openWith gives each rank its variables, and returns what the ranks got and all that they logged.
func openWith(t *testing.T, oneHost bool, variables [2]string) (got [2]string, log string) {
	warned.Clear()
	clear(verdicts.of)
	file := filepath.Join(t.TempDir(), "log")
	var configs [2]*config.Config
	for rank := range configs {
		given := map[string]string{"SHOAL_SOCKET_IFNAME": "=lo", "SHOAL_DEBUG_FILE": file}
		for variable := range strings.FieldsSeq(variables[rank]) {
			name, value, _ := strings.Cut(variable, "=")
			given[name] = value
		}
		cfg, err := config.LoadFrom(func(name string) (string, bool) { return given[name], given[name] != "" })
		must(t, err)
		cfg.SHMDisable, configs[rank] = !oneHost, cfg
	}
	groups, err := bootstrap.Local(t.Context(), configs[0], 2)
	must(t, err)
	var opening sync.WaitGroup
	for rank, group := range groups {
		opening.Go(func() {
			opened, err := Open(t.Context(), group, configs[rank], Options{Channels: 1, MaxBytes: maxBytes, Failed: func(error) {}})
			if err == nil {
				got[rank], err = opened.String(), opened.Close()
			}
			if err != nil {
				got[rank] = "error: " + err.Error()
			}
		})
	}
	opening.Wait()
	must(t, errors.Join(groups[0].Close(nil), groups[1].Close(nil)))
	text, _ := os.ReadFile(file) // there is none without a line
	return got, string(text)
}

func TestRanksAgreeOnANetwork(t *testing.T) {
	loopback := " NCCL_NET_PLUGIN=" + plugintest.Build(t, 12).Path
	other := " NCCL_NET_PLUGIN=" + plugintest.Build(t, 10, `NAME="Other"`).Path
	broken := " NCCL_NET_PLUGIN=" + plugintest.Build(t, 11, `FAILS="init"`).Path
	mute := " SHOAL_TIMEOUT=8s NCCL_NET_PLUGIN=" + plugintest.Build(t, 12, "PACES=1000000000").Path
	deaf := " SHOAL_TIMEOUT=8s NCCL_NET_PLUGIN=" + plugintest.Build(t, 9, `FAILS="listen"`).Path
	both := func(variables string) [2]string { return [2]string{variables, variables} }
	// The port is active, but no library knows its adapter.
	active := fstest.MapFS{"class/infiniband/made_up0/ports/1/state": {Data: []byte("4: ACTIVE\n")}}
	defer func(own fs.FS) { verbs.Sysfs = own }(verbs.Sysfs)

	for name, c := range map[string]struct {
		variables     [2]string
		sysfs         fstest.MapFS
		oneHost       bool
		want, warning string
	}{
		"nothing but TCP":        {want: "^Socket$"},
		"a plugin comes first":   {variables: both(loopback), sysfs: active, want: `^Loopback \S+:\d$`},
		"by its name":            {variables: both("NCCL_NET=loopback" + loopback), want: "^Loopback"},
		"by another name":        {variables: both("NCCL_NET=gIB" + loopback), want: "^Socket$", warning: `over TCP.*"Loopback".*"gib"`},
		"sockets on request":     {variables: both("NCCL_NET=Socket" + loopback), sysfs: active, want: "^Socket$"},
		"one host":               {variables: both(loopback), sysfs: active, oneHost: true, want: "^Socket$"},
		"a plugin on one rank":   {variables: [2]string{loopback, ""}, want: "^Socket$", warning: "over TCP.*rank 1 .*no net plugin"},
		"a plugin that fails":    {variables: [2]string{loopback, broken}, want: "^Socket$", warning: "over TCP.*rank 1 .*init"},
		"different plugins":      {variables: [2]string{loopback, other}, want: "^Socket$", warning: "Loopback on rank 0 but Other on rank 1"},
		"nothing gets through":   {variables: both(mute), want: "^Socket$", warning: "over TCP.*loop0:3 of rank 0 .*loop0:3 of rank 1 .*carries no RDMA"},
		"one cannot listen":      {variables: [2]string{"SHOAL_TIMEOUT=8s" + loopback, deaf}, want: "^Socket$", warning: "over TCP.*rank 1 got: .*listen returned"},
		"no trial if insisted":   {variables: both("SHOAL_NET=plugin" + mute), want: "^Loopback"},
		"insisting on them":      {variables: [2]string{"SHOAL_NET=plugin" + loopback, "SHOAL_NET=plugin" + other}, want: "error: .*Other on rank 1"},
		"beside an active port":  {sysfs: active, want: "^Socket$", warning: "over TCP, although the RDMA port made_up0:1 of rank 0 is active, because"},
		"verbs disabled":         {variables: both("NCCL_IB_DISABLE=1"), sysfs: active, want: "^Socket$"},
		"IB gives way":           {variables: both("NCCL_NET=IB"), want: "^Socket$", warning: "over TCP.*no RDMA adapter"},
		"verbs do not":           {variables: both("SHOAL_NET=verbs"), want: "error: .*no RDMA adapter"},
		"nor does a plugin":      {variables: [2]string{"SHOAL_NET=plugin" + loopback, "SHOAL_NET=plugin"}, want: "error: .*no net plugin"},
		"nor UCX, on other rank": {variables: [2]string{"NCCL_NET=UCX", "NCCL_NET=UCX NCCL_IB_HCA==absent"}, want: "error: "},
	} {
		t.Run(name, func(t *testing.T) {
			verbs.Sysfs = c.sysfs
			got, log := openWith(t, c.oneHost, c.variables)
			if want := regexp.MustCompile(c.want); !want.MatchString(got[0]) || !want.MatchString(got[1]) {
				t.Errorf("got %q, want %s", got, want)
			}
			warnings := regexp.MustCompile("WARN hosts will talk.*").FindAllString(log, -1)
			if len(warnings) != min(len(c.warning), 1) || c.warning != "" && !regexp.MustCompile(c.warning).MatchString(warnings[0]) {
				t.Errorf("want a warning %q in:\n%s", c.warning, log)
			}
		})
	}
}

func TestAPluginsAdaptersHaveTheirLinks(t *testing.T) {
	defer func(own fs.FS) { verbs.Sysfs = own }(verbs.Sysfs)
	verbs.Sysfs = fstest.MapFS{"class/infiniband/loop1/ports/1/link_layer": {Data: []byte("Ethernet\n")}}
	cfg := config.Default()
	cfg.NetPlugins = []string{plugintest.Build(t, 12, "ADAPTERS=2").Path}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	network, err := plugin.Open(cfg, 0, cfg.Logger())
	must(t, err)
	if all := network.Adapters(); all[0].Link != "" || all[1].Link != verbs.Ethernet {
		t.Errorf("got %+v", all)
	}
	must(t, network.Close())
}

func TestVerbsNeedOneKindOfLinkOnAllHosts(t *testing.T) {
	on := func(link string) offer {
		return offer{Kind: overVerbs, Name: "IB", Adapter: adapter.Properties{Name: "mlx5_0", Port: 1, Link: link}}
	}
	if _, grievance, agreed := common([]offer{on(verbs.Ethernet), on(verbs.Ethernet)}); !agreed {
		t.Errorf("equal links do not agree: %s", grievance)
	}
	least, grievance, agreed := common([]offer{on(verbs.InfiniBand), on(verbs.InfiniBand), on(verbs.Ethernet)})
	if agreed || least <= overVerbs || !strings.Contains(grievance, "Ethernet on adapter mlx5_0:1 of rank 2") {
		t.Errorf("got %v, %q, %t", least, grievance, agreed)
	}
}

func TestADoubtfulDmaBufIsUsedOnlyOnRequest(t *testing.T) {
	for setting, want := range map[string][2]bool{"": {true, false}, "1": {true, true}, "0": {false, false}} {
		given := map[string]string{"NCCL_DMABUF_ENABLE": setting}
		cfg, err := config.LoadFrom(func(name string) (string, bool) { return given[name], given[name] != "" })
		must(t, err)
		var got [2]bool
		for i := range got {
			got[i], _ = GPUDirect(cfg, adapter.Properties{DmaBuf: true}, driver.GPUDirect{DmaBuf: true, DmaBufOnRequest: i == 1}, false)
		}
		if got != want {
			t.Errorf("%q gave %v, want %v", setting, got, want)
		}
	}
}
