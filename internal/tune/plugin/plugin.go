// Package plugin loads tuner plugins that were written for NCCL or RCCL, of versions 3 to 6.
package plugin

import (
	"errors"
	"fmt"
	"log/slog"
	"runtime"
	"slices"
	"sync"
	"unsafe"

	"github.com/shoal/shoal/internal/dl"
	"github.com/shoal/shoal/internal/ncclplugin"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/tune/rules"
)

const (
	oldest, newest = 3, 6
	// ownName is that of libnccl-tuner-shoal.so.
	ownName = "shoal"
	// Ignored is the cost of what may not be chosen.
	Ignored = -1
)

// ErrOwn is Open's answer to Shoal's own plugin, whose rule files Shoal reads without it.
var ErrOwn = errors.New("the tuner plugin is Shoal's own")

var pluginLog ncclplugin.Log

// Table holds a cost in microseconds for each rules.ChoiceAt.
type Table [rules.NCCLAlgorithms * rules.NCCLProtocols]float32

// Communicator is what a plugin is told at its start.
type Communicator struct {
	ID                       uint64
	Ranks, Nodes             int
	FewestOnNode, MostOnNode int
}

// Plugin is one communicator's context in a plugin.
type Plugin struct {
	Name    string
	Version int

	getCollInfo, finalize dl.Func

	mu      sync.Mutex // plugins expect one call at a time for a context
	closed  bool
	context uintptr
	// A plugin may keep the addresses that it is given.
	shared *sharedMemory
	pinner runtime.Pinner
}

type sharedMemory struct {
	costs     Table
	channels  int32
	domains   [3]int32     // their number, and the fewest and the most ranks in one
	constants [144]float64 // of NCCL's cost model, which Shoal does not have
}

// descriptor is how every version's exported structure starts.
type descriptor struct{ name, init, getCollInfo, finalize uintptr }

// Open finds a plugin as NCCL does, and starts it. What any plugin logs from then on goes to the logger.
func Open(name string, c Communicator, log *slog.Logger) (*Plugin, error) {
	if name == ownName {
		return nil, ErrOwn
	}
	library, err := ncclplugin.Open("tuner", name)
	if err != nil {
		return nil, err
	}
	for version := newest; version >= oldest; version-- {
		symbol, found := library.Lookup(fmt.Sprint("ncclTunerPlugin_v", version))
		if !found {
			continue
		}
		d := (*descriptor)(dl.Pointer(symbol.Address))
		p := &Plugin{
			Name: dl.String(d.name), Version: version,
			getCollInfo: dl.Func{Address: d.getCollInfo}, finalize: dl.Func{Address: d.finalize},
		}
		switch {
		case p.Name == ownName: // starting it would bring a second Go runtime into a Go program
			return nil, ErrOwn
		case d.init == 0 || d.getCollInfo == 0:
			return nil, fmt.Errorf("%s lacks init or getCollInfo", symbol.Name)
		}
		if err := p.start(dl.Func{Address: d.init}, c, pluginLog.To(log)); err != nil {
			return nil, err
		}
		return p, nil
	}
	return nil, fmt.Errorf("%s exports none of ncclTunerPlugin_v%d to v%d", name, oldest, newest)
}

func (p *Plugin) start(initialize dl.Func, c Communicator, logger uintptr) error {
	p.shared = &sharedMemory{domains: [3]int32{int32(c.Nodes), int32(c.FewestOnNode), int32(c.MostOnNode)}}
	p.pinner.Pin(p.shared)
	frame := dl.NewFrame()
	defer frame.Release()
	arguments := []uintptr{uintptr(c.Ranks), uintptr(c.Nodes), logger, frame.Out(0)}
	if p.Version >= 5 {
		arguments = []uintptr{
			frame.Out(0), uintptr(c.ID), uintptr(c.Ranks), uintptr(c.Nodes), logger,
			uintptr(unsafe.Pointer(&p.shared.domains)), uintptr(unsafe.Pointer(&p.shared.constants)),
		}
	}
	if status := int32(frame.Call(initialize, arguments...)); status != 0 {
		p.pinner.Unpin()
		return fmt.Errorf("%s failed to start, with ncclResult_t %d", p.Name, status)
	}
	p.context = frame.Word(0)
	return nil
}

// Adjust returns the costs as the plugin leaves them for a call that is alone and unregistered. They
// stay as they were if it fails, or if NCCL never asks about the collective.
func (p *Plugin) Adjust(c plan.Collective, bytes int, costs Table) Table {
	const pipeOps, registered = 1, 0
	collective := slices.Index(rules.NCCLCollectives, c)
	p.mu.Lock()
	defer p.mu.Unlock()
	if collective < 0 || p.closed {
		return costs
	}
	p.shared.costs, p.shared.channels = costs, 0
	channels := uintptr(unsafe.Pointer(&p.shared.channels))
	arguments := [...]uintptr{
		p.context, uintptr(collective), uintptr(bytes), pipeOps, uintptr(unsafe.Pointer(&p.shared.costs)),
		rules.NCCLAlgorithms, rules.NCCLProtocols, registered, channels,
	}
	if p.Version == 3 { // it has no parameter for registration
		arguments[7] = channels
	}
	frame := dl.NewFrame()
	defer frame.Release()
	if int32(frame.Call(p.getCollInfo, arguments[:]...)) != 0 {
		return costs
	}
	return p.shared.costs
}

// Close ends the context. The library stays loaded.
func (p *Plugin) Close() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !p.closed && p.finalize.Address != 0 {
		frame := dl.NewFrame()
		defer frame.Release()
		frame.Call(p.finalize, p.context)
	}
	p.closed = true
	p.pinner.Unpin()
}
