// Package topotest gives tests machines to read: real captures where they are at hand, and made-up sysfs trees.
package topotest

import (
	"archive/tar"
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
)

// Shared returns the path of a real file, such as topology/h100-oci-full.xml, or skips the test.
func Shared(t testing.TB, name string) string {
	t.Helper()
	_, source, _, _ := runtime.Caller(0)
	path := filepath.Join(filepath.Dir(source), "../../../../shared/data", name)
	if _, err := os.Stat(path); err != nil {
		t.Skipf("the real files are not beside the checkout: %v", err)
	}
	return path
}

// Tree is a made-up /sys.
type Tree struct {
	Root string
	t    testing.TB
}

// NewTree returns an empty tree.
func NewTree(t testing.TB) Tree { return Tree{t.TempDir(), t} }

// KFD returns the folder of the amdgpu driver's topology.
func (s Tree) KFD() string { return filepath.Join(s.Root, "class/kfd/kfd/topology") }

func (s Tree) check(err error) {
	s.t.Helper()
	if err != nil {
		s.t.Fatal(err)
	}
}

// Write makes files in a folder, from pairs of name and text.
func (s Tree) Write(folder string, files ...string) {
	for i := 0; i < len(files); i += 2 {
		path := filepath.Join(s.Root, folder, files[i])
		s.check(os.MkdirAll(filepath.Dir(path), 0o755))
		s.check(os.WriteFile(path, []byte(files[i+1]+"\n"), 0o644))
	}
}

func (s Tree) link(name, target string) {
	path := filepath.Join(s.Root, name)
	s.check(os.MkdirAll(filepath.Dir(path), 0o755))
	if err := os.Symlink(filepath.Join(s.Root, target), path); !errors.Is(err, os.ErrExist) {
		s.check(err)
	}
}

// PCI adds a device at the end of a path of bus ids such as "0000:00:01.0/0000:01:00.0", and the bridges on the way.
func (s Tree) PCI(path string, class, vendor, numa int) {
	folder := "devices/pci0000:00"
	for busID := range strings.SplitSeq(path, "/") {
		folder += "/" + busID
		s.Write(folder, "class", "0x060400", "max_link_speed", "32.0 GT/s PCIe", "max_link_width", "16", "numa_node", fmt.Sprint(numa))
		s.link("bus/pci/devices/"+busID, folder)
	}
	s.Write(folder, "class", fmt.Sprintf("0x%06x", class), "vendor", fmt.Sprintf("0x%04x", vendor))
	s.Write(fmt.Sprint("devices/system/node/node", numa), "cpumap", fmt.Sprintf("%08x", 0xff<<(8*numa)))
}

// NIC gives a device a network interface and, unless its name is "", an active RDMA adapter.
func (s Tree) NIC(busID, ifname, adapter string, gbps int) {
	device := "bus/pci/devices/" + busID
	s.Write(device, "net/"+ifname+"/dev_port", "0")
	s.Write("class/net/"+ifname, "speed", fmt.Sprint(1000*gbps), "operstate", "up")
	s.link("class/net/"+ifname+"/device", device)
	if adapter != "" {
		s.Write("class/infiniband/"+adapter+"/ports/1", "rate", fmt.Sprint(gbps, " Gb/sec (4X NDR)"), "state", "4: ACTIVE")
		s.link("class/infiniband/"+adapter+"/device", device)
	}
}

// Unpack adds a real capture of KFD, such as kfd-mi300x-cpx, or skips the test.
func (s Tree) Unpack(name string) {
	file, err := os.Open(Shared(s.t, "sysfs/"+name+".tar.gz"))
	s.check(err)
	defer func() { _ = file.Close() }()
	plain, err := gzip.NewReader(file)
	s.check(err)
	for archive := tar.NewReader(plain); ; {
		header, err := archive.Next()
		if errors.Is(err, io.EOF) {
			return
		}
		s.check(err)
		if header.Typeflag == tar.TypeReg && filepath.IsLocal(header.Name) {
			text, err := io.ReadAll(archive)
			s.check(err)
			s.Write("class/kfd/kfd", header.Name, string(text))
		}
	}
}

// MI300X returns a made-up topology file: packages that xGMI joins all to all, each with a NIC under its switch.
// Partition p of package k is at 0000:k1:00.p, counting k from 1.
func MI300X(packages, partitions int) string {
	var text strings.Builder
	text.WriteString(`<system version="2">` + "\n")
	const pcie = `link_speed="32.0 GT/s PCIe" link_width="16"`
	for k := range packages {
		fmt.Fprintf(&text, `<cpu numaid="%d"><pci busid="0000:%x0:00.0" class="0x060400" %s>`+"\n", 2*k/packages, k+1, pcie)
		for p := range partitions {
			fmt.Fprintf(&text, `<pci busid="0000:%x1:00.%d" class="0x120000" vendor="0x1002" %s><gpu sm="%d" gcn="gfx942">`+"\n",
				k+1, p, pcie, 304/partitions)
			for peer := range packages * partitions {
				fmt.Fprintf(&text, `<xgmi target="0000:%x1:00.%d" count="1"/>`, peer/partitions+1, peer%partitions)
			}
			text.WriteString("\n</gpu></pci>\n")
		}
		fmt.Fprintf(&text, `<pci busid="0000:%x2:00.0" class="0x020700" %s><nic><net name="mlx5_%d" port="1" speed="400000"/></nic></pci>`,
			k+1, pcie, k)
		text.WriteString("</pci></cpu>\n")
	}
	return text.String() + "</system>\n"
}
