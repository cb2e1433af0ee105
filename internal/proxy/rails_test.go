package proxy

import (
	"bytes"
	"errors"
	"runtime"
	"sync"
	"testing"
	"time"

	"github.com/shoal/shoal/internal/bootstrap"
	"github.com/shoal/shoal/internal/config"
	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/device/emulator"
	"github.com/shoal/shoal/internal/engine/gpu/kernels"
	"github.com/shoal/shoal/internal/health"
	"github.com/shoal/shoal/internal/mem"
	"github.com/shoal/shoal/internal/net"
	"github.com/shoal/shoal/internal/net/adapter"
	"github.com/shoal/shoal/internal/net/backend"
	"github.com/shoal/shoal/internal/net/plugin/plugintest"
	"github.com/shoal/shoal/internal/topo"
)

// faulty is a GPU that cannot do one thing.
type faulty struct {
	driver.Device
	fault string
}

func (f faulty) Share(p driver.Ptr, bytes int) (driver.Handle, error) {
	if f.fault == "share" {
		return driver.Handle{}, driver.ErrNotShareable
	}
	return f.Device.Share(p, bytes)
}

func (f faulty) Map(h driver.Handle) (driver.Mapping, error) {
	if f.fault == "map" {
		return driver.Mapping{}, errors.New("no mapping")
	}
	return f.Device.Map(h)
}

func (f faulty) ExportDmaBuf(p driver.Ptr, bytes int) (driver.DmaBuf, error) {
	if f.fault == "export" {
		return driver.DmaBuf{}, driver.ErrNoDmaBuf
	}
	return f.Device.ExportDmaBuf(p, bytes)
}

// openRails gives ranks 0 and 1 one machine with two rails, and rank 2 the second rail of another, without GPUDirect.
// The emulator ends at its process, so the ranks only pose as three.
func openRails(t *testing.T, plugin, fault string) (proxies [3]*Proxy) {
	cfg := newRig(config.Plugin, plugin).config
	machine, err := emulator.New(emulator.Options{Devices: len(proxies), GPUDirect: driver.GPUDirect{DmaBuf: true}})
	must(t, err)
	groups, err := bootstrap.Local(t.Context(), cfg, len(proxies))
	must(t, err)
	var errs [len(proxies)]error
	var opening sync.WaitGroup
	for rank, group := range groups {
		device, err := machine.Open(rank)
		must(t, err)
		options := Options{Monitor: health.NewMonitor(group, cfg), Config: cfg, Rank: rank, Group: group, Fabric: [][]int{{1}, {0}, nil}[rank]}
		options.Heap, err = mem.NewHeap(faulty{device, fault}, false)
		must(t, err)
		var distance topo.Distance
		if rank == 2 || rank == 1 && fault == "distant" {
			distance = topo.TwoNodes
		}
		opening.Go(func() {
			options.Network, errs[rank] = net.Open(t.Context(), group, cfg, net.Options{
				Channels: channels, MaxBytes: slotBytes, Proxied: true, Failed: func(err error) { t.Error(err) },
				Choose: func(adapter.Network) (int, topo.Distance) { return min(rank, 1), distance },
			})
			if errs[rank] == nil {
				proxies[rank], errs[rank] = New(options)
			}
		})
	}
	opening.Wait()
	must(t, errors.Join(errs[:]...))
	for _, p := range proxies {
		for rank := range proxies {
			p.Group.Peers()[rank].Process, p.Group.Peers()[rank].Machine = rank, rank/2
		}
	}
	t.Cleanup(func() {
		for _, p := range proxies {
			p.Stop()
		}
		for _, p := range proxies {
			must(t, errors.Join(p.Group.Close(nil), p.Network.Close(), p.Heap.Close()))
		}
	})
	return proxies
}

func TestAnotherProcessHoldsTheSlotsOrElseTheHostDoes(t *testing.T) {
	const messages, length = 6, 5000
	for _, fault := range []string{"none", "distant", "share", "export", "map", "register"} {
		t.Run(fault, func(t *testing.T) {
			flags, wantFromDevice := []string{"ADAPTERS=2", "MEMORY_KINDS=kHost|kDevice|kDmaBuf"}, 0
			switch fault {
			case "none":
				wantFromDevice = channels * messages * length
			case "register": // after some have been taken
				flags, wantFromDevice = append(flags, `FAILS="regMrDmaBuf"`, "FAILS_AFTER=3"), 3*messages*length
			}
			plugin := plugintest.Build(t, 12, flags...)
			t.Cleanup(func() {
				if sent, fromDevice := plugin.Count("sent_by_1"), plugin.Count("sent_from_device"); sent < channels*messages*length || fromDevice != wantFromDevice {
					t.Errorf("the second adapter sent %d bytes, and %d came from a GPU", sent, fromDevice)
				}
			})
			proxies := openRails(t, plugin.Path, fault)
			var senders, receivers [channels]end
			var out, in []Route
			for i := range channels {
				senders[i] = end{Path: kernels.Path{SlotBytes: slotBytes}, sent: backend.FirstCount(), received: backend.FirstCount()}
				receivers[i] = senders[i]
				out, in = append(out, Route{2, i, true, false, &senders[i].Path}), append(in, Route{0, i, false, false, &receivers[i].Path})
			}
			must(t, proxies[2].Connect(t.Context(), in))
			must(t, proxies[0].Connect(t.Context(), out))
			proxies[0].Start()
			proxies[2].Start()
			for i := range channels * messages {
				data, deadline := bytes.Repeat([]byte{byte(i + 1)}, length), time.Now().Add(30*time.Second)
				for sent := false; !sent || !receivers[i%channels].receive(t, data); runtime.Gosched() {
					if sent = sent || senders[i%channels].send(data, length); time.Now().After(deadline) {
						t.Fatalf("message %d did not arrive", i)
					}
				}
			}
		})
	}
}
