package rails

import (
	"errors"
	"fmt"
	"slices"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/shoal/shoal/internal/bootstrap"
	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/config"
	"github.com/shoal/shoal/internal/device"
	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/memory"
	"github.com/shoal/shoal/internal/net"
	"github.com/shoal/shoal/internal/net/adapter"
	"github.com/shoal/shoal/internal/topo"
)

const (
	mostMessageBytes = 1 << 20
	// A GPU's driver cuts smaller allocations out of shared ones.
	devicePageBytes = 2 << 20
)

// station is one rank's adapters and GPUs. One locked thread uses it.
type station struct {
	offer
	group        *bootstrap.Group
	network      adapter.Network // nil if there is none
	ports        []port          // one for each of the offer's adapters
	unbind       func()
	messageBytes int
	patience     time.Duration
}

// port says where an adapter's data lies.
type port struct {
	numa   int
	gpu    driver.Device // nil without GPUDirect
	dmaBuf bool
}

func openStation(group *bootstrap.Group, cfg *config.Config, machine *topo.Machine, bytes int) *station {
	// The ranks that wait for a transfer must outlast it.
	s := &station{group: group, messageBytes: min(bytes, mostMessageBytes), patience: min(10*time.Second, cfg.Timeout/2)}
	gpus := ownGPUs(group)
	var err error
	var isPlugin bool
	if len(gpus) > 0 { // a plugin may need a context even for host memory
		s.unbind, err = gpus[0].BindThread()
	}
	if err == nil {
		s.network, isPlugin, err = net.OpenAdapters(group, cfg)
	}
	if err != nil {
		s.Why = err.Error()
		return s
	}
	s.Network, machine = s.network.Name(), net.WithAdapters(machine, s.network, cfg)
	assigned := machine.AssignNICs(nil)
	for i, a := range s.network.Adapters() {
		p, described := port{numa: machine.NICs[i].NUMA}, Adapter{Name: fmt.Sprint(a.Name, ":", a.Port), GBps: a.GBps}
		for _, gpu := range gpus {
			busID, _ := topo.ParseBusID(gpu.Info().BusID)
			serves, distance := true, topo.OneNode // as a job takes a GPU that the topology lacks
			if at := machine.GPUAt(busID); at >= 0 {
				serves, distance = assigned[at] == i, machine.RouteToNIC(busID, machine.NICs[i]).Distance
			}
			if !serves || distance > net.Farthest(cfg, gpu.GPUDirect()) {
				continue
			}
			if dmaBuf, peerMemory := net.GPUDirect(cfg, a, gpu.GPUDirect(), isPlugin); dmaBuf || peerMemory {
				p.gpu, p.dmaBuf, described.GPU = gpu, dmaBuf, gpu.Info().BusID
				break
			}
		}
		s.ports, s.Adapters = append(s.ports, p), append(s.Adapters, described)
	}
	return s
}

// ownGPUs shares the visible GPUs among a host's ranks. Without one, the adapters are tested with host memory.
func ownGPUs(group *bootstrap.Group) (gpus []driver.Device) {
	vendor, err := device.OpenDriver()
	if err != nil {
		return nil
	}
	count, err := vendor.Count()
	if err != nil || count == 0 {
		return nil
	}
	peers, place, ranks := group.Peers(), 0, 0
	for rank, peer := range peers {
		if rank == group.Rank() {
			place = ranks
		}
		if peer.Machine == peers[group.Rank()].Machine {
			ranks++
		}
	}
	for ordinal := place % count; ordinal < count; ordinal += ranks {
		if gpu, err := vendor.Open(ordinal); err == nil {
			gpus = append(gpus, gpu)
		}
	}
	return gpus
}

func (s *station) close() (err error) {
	if s.network != nil {
		err = s.network.Close()
	}
	if s.unbind != nil {
		s.unbind()
	}
	return err
}

// buffer is the slots of one end of a transfer, on the host or on a GPU.
type buffer struct {
	port
	address uintptr
	host    []byte
	stream  driver.Stream
}

// fill allocates the buffer. It must be freed even after an error.
func (b *buffer) fill(contents []byte) (err error) {
	if b.gpu == nil {
		if b.host, err = memory.MapPrivate(len(contents)); err == nil {
			b.address = uintptr(unsafe.Pointer(&b.host[0]))
			b.preferNode()
			copy(b.host, contents)
		}
		return err
	}
	if b.stream, err = b.gpu.NewStream(true); err != nil {
		return err
	}
	if b.address, err = b.gpu.AllocScratch(call.RoundUp(len(contents), devicePageBytes)); err != nil {
		return err
	}
	return b.gpu.Upload(b.address, contents, b.stream)
}

// preferNode keeps the link between sockets from making a distant adapter look slow. A container may forbid it.
func (b *buffer) preferNode() {
	const preferred, nodes = 1, 64
	if b.numa >= 0 && b.numa < nodes {
		mask := uint64(1) << b.numa
		_, _, _ = unix.Syscall6(unix.SYS_MBIND, b.address, uintptr(len(b.host)), preferred, uintptr(unsafe.Pointer(&mask)), nodes+1, 0)
	}
}

func (b *buffer) register(conn adapter.Conn, bytes int) (adapter.Region, error) {
	if b.gpu == nil || !b.dmaBuf {
		return conn.Register(adapter.Memory{Address: b.address, Bytes: bytes, OnDevice: b.gpu != nil})
	}
	buf, err := b.gpu.ExportDmaBuf(b.address, bytes)
	if err != nil {
		return 0, err
	}
	defer func() { _ = buf.File.Close() }()
	return conn.Register(adapter.Memory{
		Address: buf.Address, Bytes: buf.Bytes, OnDevice: true, DmaBuf: &adapter.DmaBuf{FD: int(buf.File.Fd()), Offset: buf.Offset},
	})
}

func (b *buffer) expect(want []byte) error {
	got := b.host
	if b.gpu != nil {
		got = make([]byte, len(want))
		if err := b.gpu.Download(got, b.address, b.stream); err != nil {
			return err
		}
	}
	if !slices.Equal(got, want) {
		return errors.New("wrong bytes arrived")
	}
	return nil
}

func (b *buffer) free() (err error) {
	if b.host != nil {
		return memory.Unmap(b.host)
	}
	if b.address != 0 {
		err = b.gpu.Free(b.address)
	}
	if b.stream != 0 {
		err = errors.Join(err, b.gpu.DestroyStream(b.stream))
	}
	return err
}
