package verbs

import (
	"errors"
	"fmt"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/shoal/shoal/internal/dl"
)

// device is an open adapter.
type device struct {
	name             string
	context, channel uintptr
	// The library does not export these: they are the provider's own.
	pollCQ, notifyCQ, postSend, postRecv dl.Func
}

func openDevice(p Port) (*device, error) {
	const unseen = "install its provider (ibverbs-providers) and load ib_uverbs; a container also needs /dev/infiniband"
	list, err := create(api.listDevices, 0)
	if err != nil {
		return nil, p.failure(fmt.Errorf("libibverbs cannot list the adapters: %w", err), unseen)
	}
	defer func() { _ = do(api.freeDevices, list) }() // it returns nothing
	entry := list
	for *at[uintptr](entry) != 0 && text(api.deviceName, *at[uintptr](entry)) != p.Adapter {
		entry += unsafe.Sizeof(entry)
	}
	if *at[uintptr](entry) == 0 {
		return nil, p.failure(errors.New("libibverbs does not find it"), unseen)
	}
	d := &device{name: p.Adapter}
	if d.context, err = create(api.openDevice, *at[uintptr](entry)); errors.Is(err, unix.EACCES) || errors.Is(err, unix.EPERM) {
		return nil, p.failure(fmt.Errorf("cannot open it: %w", err), "let this user, and its container, read and write /dev/infiniband/uverbs*")
	} else if err != nil {
		return nil, p.refused("open it", err)
	}
	c := at[verbsContext](d.context)
	d.pollCQ.Address, d.notifyCQ.Address, d.postSend.Address, d.postRecv.Address = c.pollCQ, c.notifyCQ, c.postSend, c.postRecv
	if d.channel, err = create(api.createChannel, d.context); err != nil {
		return nil, errors.Join(p.refused("create a completion channel", err), d.close())
	}
	return d, nil
}

func (d *device) close() error {
	return errors.Join(destroy(api.destroyChannel, d.channel), destroy(api.closeDevice, d.context))
}

// takesDmaBuf remembers the answer for each adapter, since opening one to ask takes milliseconds.
var takesDmaBuf sync.Map

// probe checks that verbs can use a port.
func probe(p Port) (dmaBuf bool, err error) {
	if p.Link != InfiniBand && p.Link != Ethernet {
		return false, p.failure(fmt.Errorf("its link is %s, not InfiniBand or RoCE", p.Link), "install its vendor's net plugin, such as aws-ofi-nccl for EFA")
	}
	if known, ok := takesDmaBuf.Load(p.Adapter); ok {
		return known.(bool), nil
	}
	d, err := openDevice(p)
	if err != nil {
		return false, err
	}
	domain, err := create(api.allocPD, d.context)
	if err != nil {
		return false, errors.Join(p.refused("create a protection domain", err), d.close())
	}
	if api.registerDmaBuf.Address != 0 {
		// Only a driver that knows dma-buf gets as far as looking at the descriptor.
		const noDescriptor = ^uintptr(0)
		_, err := create(api.registerDmaBuf, domain, 0, 0, 0, noDescriptor, 0)
		dmaBuf = !errors.Is(err, unix.EOPNOTSUPP) && !errors.Is(err, unix.EPROTONOSUPPORT)
	}
	takesDmaBuf.Store(p.Adapter, dmaBuf)
	return dmaBuf, errors.Join(destroy(api.freePD, domain), d.close())
}
