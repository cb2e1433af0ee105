package topo

import (
	"encoding/binary"
	"fmt"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/shoal/shoal/internal/dl"
)

// NVMLLibrary comes with NVIDIA's driver.
const NVMLLibrary = "libnvidia-ml.so.1"

const (
	nvmlMostLinks = 36
	nvmlPCIBytes  = 68 // of nvmlPciInfo_t
	nvmlNameBytes = 96
	// The types of device at the far end of an NVLink.
	nvmlRemoteCPU    = 1
	nvmlRemoteSwitch = 2
)

type nvml struct {
	*dl.Frame
	start, stop, explain, count, handle, name, pci, capability, generation, width dl.Func
	linkState, linkPCI, linkType                                                  dl.Func
}

// readNVML returns no machine and no error where the library is missing.
func readNVML(file string) (*Machine, error) {
	library, missing := dl.Open(file)
	if missing != nil {
		return nil, nil // most machines have no NVIDIA driver
	}
	n := nvml{Frame: dl.NewFrame()}
	defer n.Release()
	if err := library.Bind(map[string]*dl.Func{
		"nvmlInit_v2": &n.start, "nvmlShutdown": &n.stop, "nvmlErrorString": &n.explain, "nvmlDeviceGetCount_v2": &n.count,
		"nvmlDeviceGetHandleByIndex_v2": &n.handle, "nvmlDeviceGetName": &n.name, "nvmlDeviceGetPciInfo_v3": &n.pci,
		"nvmlDeviceGetCudaComputeCapability": &n.capability, "nvmlDeviceGetMaxPcieLinkGeneration": &n.generation,
		"nvmlDeviceGetMaxPcieLinkWidth": &n.width, "nvmlDeviceGetNvLinkState": &n.linkState,
		"nvmlDeviceGetNvLinkRemotePciInfo_v2": &n.linkPCI, "nvmlDeviceGetNvLinkRemoteDeviceType": &n.linkType,
	}); err != nil {
		return nil, err
	}
	if err := n.do(n.start); err != nil {
		return nil, err
	}
	defer n.Call(n.stop)
	if err := n.do(n.count, n.Out(0)); err != nil {
		return nil, err
	}
	m := &Machine{Version: ncclVersion}
	var failure error
	for index := range n.Word(0) {
		if err := n.addGPU(m, index); err != nil { // the GPU may be another job's, or have fallen off the bus
			failure = err
		}
	}
	if len(m.GPUs) == 0 {
		return nil, failure
	}
	return m, nil
}

func (n *nvml) do(fn dl.Func, arguments ...uintptr) error {
	if status := uint32(n.Call(fn, arguments...)); status != 0 {
		return fmt.Errorf("%s: %s", fn.Name, dl.String(n.Call(n.explain, uintptr(status))))
	}
	return nil
}

// number returns 0 for what the GPU cannot tell.
func (n *nvml) number(fn dl.Func, arguments ...uintptr) int {
	if n.do(fn, append(arguments, n.Out(0))...) != nil {
		return 0
	}
	return int(uint32(n.Word(0)))
}

// address calls an NVML function whose last parameter is an nvmlPciInfo_t, and returns what that says.
func (n *nvml) address(fn dl.Func, arguments ...uintptr) (busID string, product int, err error) {
	info := make([]byte, nvmlPCIBytes)
	if err := n.do(fn, append(arguments, n.Pin(info))...); err != nil {
		return "", 0, err
	}
	text := unix.ByteSliceToString(info[36:])
	busID, valid := ParseBusID(text)
	if !valid {
		return "", 0, fmt.Errorf("%s: %q is no PCI address", fn.Name, text)
	}
	return busID, int(binary.LittleEndian.Uint16(info[30:])), nil
}

func (n *nvml) addGPU(m *Machine, index uintptr) error {
	if err := n.do(n.handle, index, n.Out(0)); err != nil {
		return err
	}
	gpu := n.Word(0)
	busID, product, err := n.address(n.pci, gpu)
	if err != nil || m.GPUAt(busID) >= 0 {
		return err
	}
	g := GPU{BusID: busID}
	if name := make([]byte, nvmlNameBytes); n.do(n.name, gpu, n.Pin(name), nvmlNameBytes) == nil {
		g.Name = unix.ByteSliceToString(name)
	}
	if n.do(n.capability, gpu, n.Out(0), n.Out(1)) == nil {
		g.Arch = "sm_" + strconv.Itoa(int(10*n.Word(0)+n.Word(1)))
	}
	speeds := []float64{0, 2.5, 5, 8, 16, 32, 64, 128}
	m.GPUs, m.Devices = append(m.GPUs, g), append(m.Devices, Device{
		BusID: busID, NUMA: NoNUMA, Class: classGPU, Vendor: NVIDIA, Product: product,
		GTs: speeds[min(n.number(n.generation, gpu), len(speeds)-1)], Width: n.number(n.width, gpu),
	})

	for link := range uintptr(nvmlMostLinks) {
		if n.number(n.linkState, gpu, link) == 0 {
			continue
		}
		kind := n.number(n.linkType, gpu, link)
		target, _, err := n.address(n.linkPCI, gpu, link)
		if err != nil { // virtual machines hide the switches
			target, kind = anySwitch, nvmlRemoteSwitch
		}
		if kind != nvmlRemoteCPU {
			m.Links = append(m.Links, Link{Kind: NVLink, From: busID, To: target, Count: 1, ToSwitch: kind == nvmlRemoteSwitch})
		}
	}
	return nil
}
