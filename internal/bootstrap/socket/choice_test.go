package socket

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"github.com/shoal/shoal/internal/config"
)

// host takes label=address, in the kernel's order. A ! marks an interface without a carrier.
func host(text string) (present []interfaceAddress) {
	for field := range strings.FieldsSeq(text) {
		field, dead := strings.CutPrefix(field, "!")
		label, address, _ := strings.Cut(field, "=")
		name, _, _ := strings.Cut(label, ":")
		present = append(present, interfaceAddress{name: name, label: label, address: netip.MustParseAddr(address), running: !dead})
	}
	return present
}

func TestChoose(t *testing.T) {
	const usual = "lo=127.0.0.1 docker0=172.17.0.1 eth1=10.0.1.1 eth10=10.0.10.1 ib0=10.9.0.1 lo=::1 eth1=fd01::1 eth1=fe80::1"
	const rails = "eth0=10.0.0.1 ib0=10.9.0.1 ib1=10.9.1.1 ib2=10.9.2.1"
	far := Reach{OtherMachines: true}
	for _, c := range []struct {
		host, ifname, family string
		reach                Reach
		want                 string
	}{
		{usual, "", "", Reach{}, "[127.0.0.1 ::1]"},
		{usual, "", "", far, "[10.9.0.1 10.0.1.1 10.0.10.1 fd01::1 172.17.0.1]"},
		{usual, "eth", config.IPv4, Reach{true, netip.MustParseAddr("10.0.10.1")}, "[10.0.10.1 10.0.1.1]"},
		{usual, "", config.IPv6, far, "[fd01::1]"},
		{usual, "=eth1", "", Reach{}, "[10.0.1.1 fd01::1]"},
		{usual, "^eth,docker", "", far, "[10.9.0.1]"},
		{usual, "^=eth1,ib0", "", far, "[10.0.10.1 172.17.0.1]"},
		{usual, "lo", "", far, "[127.0.0.1 ::1]"},
		{usual, "=eth", "", far, "[]"},
		{usual, "eth1", config.IPv6, Reach{true, netip.MustParseAddr("fe80::1")}, "[fe80::1 fd01::1]"},
		{"lo=127.0.0.1", "", "", far, "[127.0.0.1]"},
		{"docker0=172.17.0.1 docker0=fe80::2 eth0=fe80::1", "", "", far, "[fe80::1 172.17.0.1 fe80::2]"},
		{"eth0=10.0.0.1 veth1=fe80::2 ib0=fe80::1", "", "", far, "[10.0.0.1 fe80::1]"},
		{"!ib0=10.9.0.1 virbr0=10.1.0.1 eth0=10.0.0.1", "", "", far, "[10.0.0.1 10.1.0.1 10.9.0.1]"},
		{rails, "", "", far, "[10.9.0.1 10.9.1.1 10.9.2.1 10.0.0.1]"},
		{rails, "^lo", "", far, "[10.9.0.1 10.9.1.1 10.0.0.1 10.9.2.1]"},
		{"eth0=10.0.0.1 eth0:1=10.0.1.1", "^=eth0", "", far, "[10.0.1.1]"},
		{"eth0=10.0.0.1 eth0:1=10.0.1.1", "=eth0:1", "", far, "[10.0.1.1]"},
	} {
		got, err := choose(&config.Config{SocketIfname: c.ifname, SocketFamily: c.family}, c.reach, host(c.host))
		if fmt.Sprint(got) != c.want || (err != nil) != (c.want == "[]") {
			t.Errorf("%+v: got %v, %v", c, got, err)
		}
	}
}
