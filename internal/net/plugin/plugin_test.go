package plugin_test

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"
	"unsafe"

	"github.com/shoal/shoal/internal/config"
	"github.com/shoal/shoal/internal/dl"
	"github.com/shoal/shoal/internal/memory"
	"github.com/shoal/shoal/internal/net/adapter"
	"github.com/shoal/shoal/internal/net/adapter/adaptertest"
	"github.com/shoal/shoal/internal/net/plugin"
	"github.com/shoal/shoal/internal/net/plugin/plugintest"
)

const commID = 1<<40 + 7

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func expectError(t *testing.T, err error, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if err == nil || !strings.Contains(err.Error(), part) {
			t.Errorf("the error lacks %q: %v", part, err)
		}
	}
}

// tryOpen locks the test to its thread. The network is the caller's to close.
func tryOpen(t *testing.T, list string) (adapter.Network, *strings.Builder, error) {
	runtime.LockOSThread()
	t.Cleanup(runtime.UnlockOSThread)
	t.Setenv("NCCL_NET_PLUGIN", list)
	cfg, err := config.Load()
	must(t, err)
	log := new(strings.Builder)
	network, err := plugin.Open(cfg, commID, slog.New(slog.NewTextHandler(log, nil)))
	return network, log, err
}

func open(t *testing.T, list string) (adapter.Network, *strings.Builder) {
	t.Helper()
	network, log, err := tryOpen(t, list)
	must(t, err)
	t.Cleanup(func() { must(t, network.Close()) })
	return network, log
}

// pair is a connection of a network with itself, and a page to send from and one to receive in.
type pair struct {
	sender         adapter.Sender
	receiver       adapter.Receiver
	from, to       adapter.Region
	source, target []byte
}

const page = 4096

func addressOf(b []byte) uintptr { return uintptr(unsafe.Pointer(&b[0])) }

func connect(t *testing.T, network adapter.Network) (p *pair, err error) {
	mapped, err := memory.MapPrivate(2 * page)
	must(t, err)
	p = &pair{source: mapped[:page], target: mapped[page:]}
	listener, handle, err := network.Listen(0)
	t.Cleanup(func() {
		for _, made := range []interface{ Close() error }{p.sender, p.receiver, listener} {
			if made != nil {
				must(t, made.Close())
			}
		}
		must(t, memory.Unmap(mapped))
	})
	for err == nil && (p.sender == nil || p.receiver == nil) {
		if p.sender == nil {
			p.sender, err = network.Connect(0, &handle)
		} else {
			p.receiver, err = listener.Accept()
		}
	}
	if err == nil {
		p.from, err = p.sender.Register(adapter.Memory{Address: addressOf(p.source), Bytes: page})
	}
	if err == nil {
		p.to, err = p.receiver.Register(adapter.Memory{Address: addressOf(p.target), Bytes: page})
	}
	return p, err
}

// move sends a message, receives it and flushes it.
func (p *pair) move(bytes int) (err error) {
	for _, step := range []struct {
		conn  adapter.Conn
		start func() (adapter.Request, error)
	}{
		{p.sender, func() (adapter.Request, error) { return p.sender.Send(p.from, addressOf(p.source), bytes) }},
		{p.receiver, func() (adapter.Request, error) { return p.receiver.Receive(p.to, addressOf(p.target), bytes) }},
		{p.receiver, func() (adapter.Request, error) { return p.receiver.Flush(p.to, addressOf(p.target), bytes) }},
	} {
		var request adapter.Request
		for err == nil && request == 0 {
			request, err = step.start()
		}
		for done := false; err == nil && !done; {
			done, _, err = step.conn.Test(request)
		}
	}
	return err
}

func eachVersion(t *testing.T, test func(t *testing.T, version int)) {
	for _, version := range plugintest.Versions {
		t.Run(fmt.Sprint("v", version), func(t *testing.T) { test(t, version) })
	}
}

func TestConformance(t *testing.T) {
	eachVersion(t, func(t *testing.T, version int) {
		p := plugintest.Build(t, version, "ADAPTERS=2")
		adaptertest.Run(t, adaptertest.Subject{To: 1, Open: func(t *testing.T) adapter.Network {
			network, _, err := tryOpen(t, p.Path)
			must(t, err)
			return network
		}})
		if p.Count("sent_by_0") < 1<<20 || p.Count("received_by_1") < 1<<20 || p.Count("again") < 100 {
			t.Errorf("the plugin sent %d bytes, and said to call again %d times", p.Count("sent"), p.Count("again"))
		}
		// One context is kept, and the earlier versions have none.
		if starts, ends := p.Count("starts"), p.Count("ends"); starts != ends+1 || (ends > 0) != (version >= 11) {
			t.Errorf("the plugin was started %d times, and ended %d times", starts, ends)
		}
	})
}

func TestWhatEachVersionSaysAndIsTold(t *testing.T) {
	eachVersion(t, func(t *testing.T, version int) {
		p := plugintest.Build(t, version, "ADAPTERS=2", "MEMORY_KINDS=5", "FORCE_FLUSH=1", "LONGEST_MESSAGE=1000", "MBPS=200000",
			`PCI_PATHS="/sys/devices/pci0000:10/0000:10:01.0/0000:1a:00.1"`)
		config.ProcessDefaults = map[string]string{"SHOAL_IB_TC": "41"}
		defer func() { config.ProcessDefaults = nil }()
		network, log := open(t, p.Path)
		first := adapter.Properties{Name: "loop0", Port: 3, BusID: "0000:1a:00.1", GBps: 25, Latency: 7, DmaBuf: true, ForceFlush: version >= 9}
		second := first
		second.Name, second.BusID = "loop1", ""
		if got := network.Adapters(); network.Name() != "Loopback" || !slices.Equal(got, []adapter.Properties{first, second}) {
			t.Errorf("%s has the adapters %+v", network.Name(), got)
		}
		for _, want := range []string{fmt.Sprintf("version %d has 2 adapters", version), fmt.Sprintf("Loaded net plugin Loopback (v%d)", version)} {
			if !strings.Contains(log.String(), want) {
				t.Errorf("the log lacks %q:\n%s", want, log)
			}
		}
		c, err := connect(t, network)
		must(t, err)
		must(t, c.move(1000))
		if version >= 9 {
			expectError(t, c.move(1001), "loop0", "the limit is 1000")
		}
		if class := p.Count("traffic_class"); version >= 10 && class != 41 {
			t.Errorf("the plugin was given the traffic class %d", class)
		}
		if id := p.Count("id"); version >= 11 && id != commID {
			t.Errorf("the plugin was given the ID %#x", id)
		}
	})
}

func TestErrorsNameTheAdapterTheCallAndTheCause(t *testing.T) {
	for _, function := range []string{"listen", "connect", "accept", "regMr", "isend", "irecv", "iflush", "test"} {
		t.Run(function, func(t *testing.T) {
			network, _ := open(t, plugintest.Build(t, 12, fmt.Sprintf("FAILS=%q", function)).Path)
			c, err := connect(t, network)
			if err == nil {
				err = c.move(100)
			}
			advice := cmp.Or(map[string]string{"listen": "ulimit -n", "regMr": "ulimit -l"}[function], "port or cable")
			expectError(t, err, "adapter loop0:3", "net plugin Loopback", function+" returned ncclSystemError", "was told to fail", advice)
		})
	}
}

func TestAbandoningReceivesIsNoWarning(t *testing.T) {
	network, log := open(t, plugintest.Build(t, 12).Path)
	c, err := connect(t, network)
	must(t, err)
	for request := adapter.Request(0); request == 0; {
		request, err = c.receiver.Receive(c.to, addressOf(c.target), page)
		must(t, err)
	}
	must(t, c.receiver.Close())
	if !strings.Contains(log.String(), `INFO msg="NET/Loopback: closing with requests in flight`) {
		t.Errorf("the log is:\n%s", log)
	}
}

func TestMovingNothingKeepsOnlyHeaders(t *testing.T) {
	network, _ := open(t, plugintest.Build(t, 12, "MOVES_NOTHING=1").Path)
	c, err := connect(t, network)
	must(t, err)
	c.source[0], c.source[100] = 1, 2
	for range 200 {
		must(t, errors.Join(c.move(16), c.move(page)))
	}
	if c.target[0] != 1 || c.target[100] != 0 {
		t.Errorf("the header has %d, and the data %d", c.target[0], c.target[100])
	}
}

func TestTheFirstThatWorksIsUsed(t *testing.T) {
	refusals := map[string]string{
		"absent":                    "libnccl-net-absent.so",
		"STATIC_PLUGIN":             "exports none",
		plugintest.Build(t, 7).Path: "exports none",
		plugintest.Build(t, 9, "ADAPTERS=0").Path:        "finds no adapter",
		plugintest.Build(t, 10, "UNPACKING=1").Path:      "unpacking",
		plugintest.Build(t, 11, `FAILS="init"`).Path:     "init was told to fail",
		plugintest.Build(t, 12, `NAME="Libfabric"`).Path: `is called "Libfabric"`,
	}
	t.Setenv("NCCL_NET", "loopBACK")
	list := ""
	for name, want := range refusals {
		_, _, err := tryOpen(t, name)
		expectError(t, err, want)
		list += name + ","
	}
	if network, _ := open(t, list+plugintest.Build(t, 8).Path); network.Name() != "Loopback" {
		t.Errorf("the network is %s", network.Name())
	}
	t.Setenv("NCCL_NET", "AWS Libfabric")
	if network, _ := open(t, list); network.Name() != "Libfabric" {
		t.Errorf("the network is %s", network.Name())
	}
	if _, _, err := tryOpen(t, "none"); !errors.Is(err, plugin.ErrNone) {
		t.Errorf("none gives %v", err)
	}
}

// The loader reads LD_LIBRARY_PATH when a process starts.
func TestFilesAreFoundAsNCCLAndRCCLFindThem(t *testing.T) {
	if name, isChild := os.LookupEnv("TEST_PLUGIN_NAME"); isChild {
		open(t, name)
		return
	}
	library, err := os.ReadFile(plugintest.Build(t, 8).Path)
	must(t, err)
	for file, name := range map[string]string{
		"libnccl-net.so": "", "librccl-net.so": "", "libnccl-net-ofi.so": "ofi", "librccl-net-ofi.so": "ofi", "libmine.so": "libmine.so",
	} {
		folder := t.TempDir()
		must(t, os.WriteFile(filepath.Join(folder, file), library, 0o700))
		child := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$")
		child.Env = append(os.Environ(), "LD_LIBRARY_PATH="+folder, "TEST_PLUGIN_NAME="+name)
		if out, err := child.CombinedOutput(); err != nil {
			t.Errorf("%s is not found by %q: %v\n%s", file, name, err, out)
		}
	}
}

func TestPluginsSeeConfFilesAndChangeNoSetting(t *testing.T) {
	conf := filepath.Join(t.TempDir(), "nccl.conf")
	must(t, os.WriteFile(conf, []byte("FI_PROVIDER=efa\n"), 0o600))
	t.Setenv("NCCL_CONF_FILE", conf)
	t.Setenv("NCCL_NET_FORCE_FLUSH", "0")
	p := plugintest.Build(t, 8, `READS="FI_PROVIDER"`, `SETS="NCCL_NET_FORCE_FLUSH=1"`)
	network, _ := open(t, p.Path)
	if read := p.Reported("read"); !slices.Equal(read, []string{"efa"}) || !network.Adapters()[0].ForceFlush {
		t.Errorf("the plugin read %q, and has the adapters %+v", read, network.Adapters())
	}

	// The C front ends read the C library's environment.
	open(t, plugintest.Build(t, 8, `SETS="NCCL_PROTO=simple"`).Path)
	defer func(usual func() []string) { config.Environ = usual }(config.Environ)
	config.Environ = func() []string { return []string{"NCCL_PROTO=simple"} }
	cfg, err := config.Load()
	must(t, err)
	if spelling := cfg.Spelling("SHOAL_PROTO"); spelling != "SHOAL_PROTO" {
		t.Errorf("the plugin's %s was taken for the user's", spelling)
	}
}

// The child ends as a C program does, while a thread tests a receive. The plugin reports a call that comes too late.
func TestNoCallFollowsAPluginsHandlerOfExit(t *testing.T) {
	path := os.Getenv("TEST_EXITING_PLUGIN")
	if path == "" {
		p := plugintest.Build(t, 9, "ENDS_AT_EXIT=1")
		child := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$")
		child.Env = append(os.Environ(), "TEST_EXITING_PLUGIN="+p.Path)
		if out, err := child.CombinedOutput(); err != nil || p.Count("exits") != 1 {
			t.Errorf("%v, after %d handlers\n%s", err, p.Count("exits"), out)
		}
		return
	}
	network, _ := open(t, path)
	p, err := connect(t, network)
	var request adapter.Request
	for err == nil && request == 0 {
		request, err = p.receiver.Receive(p.to, addressOf(p.target), page)
	}
	must(t, err)
	program, err := dl.Open("")
	must(t, err)
	exit, _ := program.Lookup("exit")
	go dl.NewFrame().Call(exit, 0)
	for err == nil {
		_, _, err = p.receiver.Test(request)
	}
	t.Fatal(err)
}
