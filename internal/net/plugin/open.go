// Package plugin loads net plugins that were written for NCCL or RCCL, of versions 8 to 12.
package plugin

import (
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"slices"
	"strings"
	"sync"

	"github.com/ebitengine/purego"

	"github.com/shoal/shoal/internal/config"
	"github.com/shoal/shoal/internal/dl"
	"github.com/shoal/shoal/internal/ncclplugin"
	"github.com/shoal/shoal/internal/net/adapter"
)

// ErrNone is Open's error where no plugin is installed or wanted. Any other is worth telling the user.
var ErrNone = errors.New("no net plugin")

var (
	usualFiles = []string{"libnccl-net.so", "librccl-net.so"}
	pluginLog  ncclplugin.Log

	// starting guards libraries, and makes plugins start and end one at a time, as they do under NCCL.
	starting  sync.Mutex
	libraries = map[uintptr]*library{} // by the address of their functions
)

// library is a loaded plugin.
type library struct {
	address uintptr
	file    string
	version int
	// As in NCCL, a plugin whose first init fails is not tried again.
	started  bool
	startErr error
	// kept is closed, but not yet finalized.
	kept *network
}

// Open starts the first plugin that the settings allow and that works. All ranks of a communicator give the same ID.
// The calling thread must stay locked until Close, with the context of the rank's GPU if it has one.
func Open(cfg *config.Config, commID uint64, log *slog.Logger) (adapter.Network, error) {
	names := cfg.NetPlugins
	if names == nil {
		names = usualFiles
	}
	environment, err := loadEnvironment()
	if err != nil {
		return nil, err
	}
	starting.Lock()
	defer starting.Unlock()
	before := environment.entries()
	defer func() { config.Disregard(before, environment.entries()) }()

	var failures []error
	for _, name := range names {
		l, err := load(name)
		if errors.Is(err, fs.ErrNotExist) && cfg.NetPlugins == nil {
			continue
		}
		if err != nil {
			failures = append(failures, err)
			continue
		}
		if wanted := cfg.NetPluginName(); wanted != "" && !l.isCalled(wanted) {
			failures = append(failures, fmt.Errorf("the net plugin in %s is called %q, and %s asks for %q",
				l.file, l.name(), cfg.Spelling("SHOAL_NET"), wanted))
			continue
		}
		environment.supply(cfg.ConfVariables())
		n, err := start(l, commID, cfg.NetPluginTrafficClass(), pluginLog.To(log))
		if err != nil {
			failures = append(failures, fmt.Errorf("the net plugin in %s cannot be used: %w", l.file, err))
			continue
		}
		n.heed(environment)
		// A plugin warns of every call that fails, even of a receive whose peer has merely finished first.
		n.unhush = sync.OnceFunc(pluginLog.Hush())
		log.Info(fmt.Sprintf("NET/Plugin: Loaded net plugin %s (v%d) from %s", n.Name(), l.version, l.file))
		return n, nil
	}
	if len(failures) == 0 {
		return nil, ErrNone
	}
	return nil, errors.Join(failures...)
}

// functions reads the plugin's table afresh, because its init may fill in the other functions, and change its name.
func (l *library) functions() functions { return readFunctions(l.address, l.version) }

func (l *library) name() string { return dl.String(l.functions().name) }

// isCalled reports whether the plugin has that name. aws-ofi-nccl has three, and goes by the one in the environment that it
// was loaded in.
func (l *library) isCalled(wanted string) bool {
	name, wanted := strings.ToLower(l.name()), strings.ToLower(wanted)
	libfabric := []string{"libfabric", "aws libfabric", "ofi"}
	return name == wanted || slices.Contains(libfabric, name) && slices.Contains(libfabric, wanted)
}

func load(name string) (*library, error) {
	loaded, err := ncclplugin.Open("net", name)
	if err != nil {
		return nil, fmt.Errorf("the net plugin %s does not load (%w): put it, and what it needs, on LD_LIBRARY_PATH, "+
			"or set NCCL_NET_PLUGIN to its path or to none", name, err)
	}
	for version := newest; version >= oldest; version-- {
		symbol, found := loaded.Lookup(fmt.Sprint("ncclNetPlugin_v", version))
		if !found {
			continue
		}
		if libraries[symbol.Address] == nil {
			libraries[symbol.Address] = &library{address: symbol.Address, file: symbol.File(), version: version}
		}
		l := libraries[symbol.Address]
		if l.functions().init == 0 {
			return nil, fmt.Errorf("%s in %s has no init: install another release of the plugin", symbol.Name, l.file)
		}
		return l, nil
	}
	return nil, fmt.Errorf("the net plugin %s exports none of ncclNetPlugin_v%d to v%d: install a release for NCCL 2.20 or later",
		name, oldest, newest)
}

// profiler returns the address of a profiler's callback that does nothing. Plugins call theirs without a check.
var profiler = sync.OnceValue(func() uintptr { return purego.NewCallback(func() uintptr { return uintptr(success) }) })
