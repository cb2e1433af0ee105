package verbs

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"testing/fstest"
	"time"

	"golang.org/x/sys/unix"

	"github.com/shoal/shoal/internal/config"
	"github.com/shoal/shoal/internal/net/adapter"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantWords(t *testing.T, err error, words ...string) {
	t.Helper()
	for _, word := range words {
		if err == nil || !strings.Contains(err.Error(), word) {
			t.Errorf("got %v, want %q in it", err, word)
		}
	}
}

// settings takes variables with blanks between them.
func settings(t *testing.T, variables string) *config.Config {
	cfg, err := config.LoadFrom(func(name string) (string, bool) {
		for variable := range strings.FieldsSeq(variables) {
			if value, ok := strings.CutPrefix(variable, name+"="); ok {
				return value, true
			}
		}
		return "", false
	})
	must(t, err)
	return cfg
}

// mixedHost has an adapter of each kind. Its RoCE port lists each address twice, as Mellanox's do.
func mixedHost() fstest.MapFS {
	sysfs := fstest.MapFS{}
	put := func(name, text string) { sysfs[adapterDir+"/"+name] = &fstest.MapFile{Data: []byte(text + "\n")} }
	for i, port := range [][3]string{
		{"mlx5_2", Ethernet, "4: ACTIVE"}, {"mlx5_10", InfiniBand, "4: ACTIVE"}, {"mlx5_1", InfiniBand, "2: INIT"},
		{"rdmap0", "Unknown", "4: ACTIVE"}, {"irdma0", Ethernet, "4: ACTIVE"},
	} {
		put(port[0]+"/ports/1/link_layer", port[1])
		put(port[0]+"/ports/1/state", port[2])
		put(port[0]+"/ports/1/rate", "400 Gb/sec (4X NDR)")
		put(port[0]+"/device/uevent", fmt.Sprintf("DRIVER=any\nPCI_SLOT_NAME=0000:%d0:00.0", i))
	}
	put("irdma0/node_type", "4: RNIC")
	put("mlx5_10/ports/1/gids/0", "fe80:0000:0000:0000:0002:c903:0001:0001")
	put("mlx5_10/ports/1/gids/1", "fe80:0000:0000:0000:0000:0000:0000:0000")
	for i, address := range []string{"fe80::1", "::ffff:10.0.0.1", "::", "fd00::1", "::ffff:172.16.0.1"} {
		for j, kind := range []string{"IB/RoCE v1", "RoCE v2"} {
			put(fmt.Sprint("mlx5_2/ports/1/gids/", 2*i+j), netip.MustParseAddr(address).StringExpanded())
			put(fmt.Sprint("mlx5_2/ports/1/gid_attrs/types/", 2*i+j), kind)
		}
	}
	return sysfs
}

func TestPortsAreActiveAndAllowed(t *testing.T) {
	for filter, want := range map[string]string{
		"": "[mlx5_2:1 mlx5_10:1 rdmap0:1 irdma0:1]", "mlx5_1": "[mlx5_10:1]", "^=mlx5_2:1,rdmap0,irdma0:2": "[mlx5_10:1 irdma0:1]",
		"=mlx5_1": "mlx5_1:1 is INIT", "=mlx5": `NCCL_IB_HCA="=mlx5" leaves none`, "mlx5_2:2": "leaves none",
	} {
		if ports, err := AllowedPorts(settings(t, "NCCL_IB_HCA="+filter), mixedHost()); !strings.Contains(fmt.Sprint(ports, err), want) {
			t.Errorf("%q gave %v, %v", filter, ports, err)
		}
	}
	if _, err := AllowedPorts(config.Default(), fstest.MapFS{}); !errors.Is(err, ErrNoAdapter) {
		t.Errorf("a host without adapters gave %v", err)
	}
	ports := listPorts(mixedHost())
	if p := ports[1]; p.gbps() != 50 || p.busID() != "0000:10:00.0" {
		t.Errorf("%v has %v GB/s at %s", p, p.gbps(), p.busID())
	}
	for _, p := range ports[3:] {
		_, err := probe(p)
		wantWords(t, err, p.String(), "net plugin")
	}
}

func TestGIDsAreChosenAsNCCLDoes(t *testing.T) {
	ports := listPorts(mixedHost())
	for variables, want := range map[string]int{
		"": 3, "NCCL_IB_GID_INDEX=-1": 3, "NCCL_IB_GID_INDEX=0": 0, "NCCL_IB_ROCE_VERSION_NUM=1": 2, "NCCL_IB_ADDR_FAMILY=AF_INET6": 7,
		"NCCL_IB_ADDR_RANGE=172.16.5.5/16": 9, "NCCL_IB_ADDR_RANGE=fd00::/8": 3, "NCCL_IB_ADDR_RANGE=192.0.2.0/24": 0,
		"NCCL_IB_GID_INDEX=2 NCCL_IB_ADDR_FAMILY=AF_INET6": 2,
	} {
		if got, err := ports[0].GID(settings(t, variables)); err != nil || got.Index != want {
			t.Errorf("%q gave %v, %v, want index %d", variables, got, err, want)
		}
	}
	empty := settings(t, "NCCL_IB_GID_INDEX=5")
	_, err := ports[0].GID(empty)
	wantWords(t, err, "mlx5_2:1", "NCCL_IB_GID_INDEX=5", "3 for 10.0.0.1 with RoCE v2")
	if got, err := ports[1].GID(empty); err != nil || got.Index != 0 {
		t.Errorf("InfiniBand gave %v, %v", got, err)
	}
}

// Soft-RoCE has no LIDs.
func TestInfiniBandUsesTheGlobalHeaderOnlyWhereItMust(t *testing.T) {
	c := conn{network: &network{config: settings(t, "NCCL_IB_SL=5")}, port: &port{Port: Port{Number: 2}}}
	c.own = endpoint{Link: InfiniBand, GID: netip.MustParseAddr("fe80::1")}
	for _, test := range []struct {
		peer     string
		demanded bool
		lid      uint16
		global   uint8
	}{{"fe80::2", false, 7, 0}, {"fe80::2", true, 7, 1}, {"fec0:0:0:1::2", false, 7, 1}, {"fec0:0:40:1::2", false, 0x40, 1}} {
		c.needsGlobal = test.demanded
		got := c.route(endpoint{GID: netip.MustParseAddr(test.peer), LID: 7})
		if got.lid != test.lid || got.global != test.global || got.serviceLevel != 5 || got.port != 2 {
			t.Errorf("%+v gave %+v", test, got)
		}
	}
}

func TestAHandleHoldsAnAddressForEachRail(t *testing.T) {
	var i invitation
	want := []netip.AddrPort{netip.MustParseAddrPort("[fd00::1]:9")}
	for rail := range byte(12) {
		want = append(want, netip.AddrPortFrom(netip.AddrFrom4([4]byte{10, rail, 0, 1}), 1000))
	}
	for _, place := range want {
		i.add(place)
	}
	if i.add(want[1]) || !slices.Equal(i.places(), want) || binary.Size(i) != adapter.HandleBytes {
		t.Errorf("%d bytes hold %v", binary.Size(i), i.places())
	}
	if i.Places[0] = 200; i.places() != nil {
		t.Errorf("a broken handle holds %v", i.places())
	}
}

func TestAnAddressThatIsNotFoundIsSoughtAgain(t *testing.T) {
	c, answers := conn{network: &network{config: config.Default()}}, []error{unix.ETIMEDOUT, unix.EINVAL, nil}
	err := c.resolve(t.Context(), func() (err error) {
		err, answers = answers[0], answers[1:]
		return err
	})
	c.network.config = settings(t, "SHOAL_TIMEOUT=1ms")
	if last := c.resolve(t.Context(), func() error { return unix.ETIMEDOUT }); !errors.Is(err, unix.EINVAL) || !errors.Is(last, unix.ETIMEDOUT) {
		t.Errorf("got %v, and for an address that is never found %v", err, last)
	}
}

func TestAnAdapterGivesUpBeforeACallDoes(t *testing.T) {
	for variables, want := range map[string]int{
		"": 20, "SHOAL_TIMEOUT=0": 20, "SHOAL_TIMEOUT=20s": 18, "SHOAL_TIMEOUT=1ms": 14, "SHOAL_TIMEOUT=20s NCCL_IB_TIMEOUT=22": 22,
	} {
		if got := tryExponent(settings(t, variables)); got != want {
			t.Errorf("%q gave %d, want %d", variables, got, want)
		}
	}
	if got := retryTime(20, 7).Round(time.Second); got != 34*time.Second {
		t.Errorf("the defaults try for %v", got)
	}
}

func TestSettingsHaveNCCLsDefaultsAndRanges(t *testing.T) {
	describe := func(c *config.Config) string {
		return fmt.Sprint(c.IBServiceLevel, c.IBKeyIndex, c.IBTimeout, c.IBRetries, c.IBQueuePairs, c.IBRelaxedOrdering, c.AdaptiveRouting(true), c.AdaptiveRouting(false))
	}
	for variables, want := range map[string]string{
		"NCCL_IB_SL=-1 NCCL_IB_PCI_RELAXED_ORDERING=2 NCCL_IB_ADAPTIVE_ROUTING=-2":                     "0 0 20 7 1 true true false",
		"NCCL_IB_SL=19 NCCL_IB_TIMEOUT=50 NCCL_IB_RETRY_CNT=13 NCCL_IB_ADAPTIVE_ROUTING=1":             "3 0 31 7 1 true true true",
		"NCCL_IB_PKEY=1 NCCL_IB_QPS_PER_CONNECTION=4 NCCL_IB_PCI_RELAXED_ORDERING=0 NCCL_IB_TIMEOUT=0": "0 1 0 7 4 false true false",
	} {
		if got := describe(settings(t, variables)); got != want {
			t.Errorf("%q gave %s, want %s", variables, got, want)
		}
	}
}

func TestAHostUsesOneKindOfLink(t *testing.T) {
	ports := listPorts(mixedHost())
	roce, infiniBand := ports[0], ports[1]
	for want, hosts := range map[string][][]Port{
		InfiniBand: {{infiniBand}, {roce, infiniBand}, {roce, roce, infiniBand}},
		Ethernet:   {{roce}, {infiniBand, roce, roce, roce}},
	} {
		for _, ports := range hosts {
			if got := mainLink(ports); got != want {
				t.Errorf("%v gave %s, want %s", ports, got, want)
			}
		}
	}
}
