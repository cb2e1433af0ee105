package test

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/shoal/shoal"
)

// seat is what a summer is told.
type seat struct {
	ID         shoal.ID
	Rank, Size int
}

// summer makes an ID and says it. Then it joins, and says the sum of 1 over all ranks, or its error.
var summer = defineRole("summer", func() error {
	id, err := shoal.NewID()
	if err != nil {
		return err
	}
	say(id)
	s, _ := listen[seat]()
	comm, err := shoal.Join(background, s.ID, s.Rank, s.Size)
	if err != nil {
		say(err.Error())
		return nil
	}
	sum := []float32{1}
	if err := comm.AllReduce(background, shoal.Slice(sum), shoal.Slice(sum), shoal.Sum); err != nil {
		return err
	}
	say(fmt.Sprint(sum[0]))
	return comm.Close()
})

// wantSum has the summers join by the first one's ID, as a program written for NCCL does.
func wantSum(t *testing.T, job ...*process) {
	t.Helper()
	var ids []shoal.ID
	for _, p := range job {
		ids = append(ids, hear[shoal.ID](p))
	}
	for rank, p := range job {
		p.tell(seat{ids[0], rank, len(job)})
	}
	for rank, p := range job {
		if got := hear[string](p); got != fmt.Sprint(len(job)) {
			t.Fatalf("rank %d got %s", rank, got)
		}
	}
	for _, p := range job {
		p.finish()
	}
}

func wantWarnings(t *testing.T, p *process, parts ...string) {
	t.Helper()
	log := p.stderr.String()
	if wantText(t, errors.New(log), parts...); strings.Count(log, " WARN ") != len(parts) {
		t.Errorf("want %d warnings in\n%s", len(parts), log)
	}
}

func TestOddValuesAndUnusableFilesOnlyWarn(t *testing.T) {
	dir := t.TempDir()
	wrong := filepath.Join(dir, "wrong")
	must(t, os.WriteFile(wrong, []byte("<neither rules nor XML"), 0o600))
	odd := []string{
		"NCCL_IB_GID_INDEX=3,6", "NCCL_IB_TC=0x6a,", "NCCL_P2P_DISABLE=no", "NCCL_MAX_NCHANNELS=-1", "NCCL_PROTO=^",
		"NCCL_SOCKET_IFNAME=lo:1,^eth", "NCCL_NET=AWS Libfabric", "NCCL_SHM_DISABLE=1 # sockets",
		"NCCL_TOPO_FILE=" + dir, "NCCL_TOPO_DUMP_FILE=" + wrong + "/dump", "NCCL_CONF_FILE=" + dir, "NCCL_TUNER_PLUGIN=" + wrong,
		"NCCL_TUNER_CONFIG_FILE=" + wrong, "MSCCL_ALGO_DIR=" + dir + "/absent", "MSCCL_XML_FILES=" + wrong,
	}
	var names []string
	for _, variable := range odd {
		names = append(names, strings.Split(variable, "=")[0])
	}
	env := slices.Concat(odd, []string{"SHOAL_SOCKET_IFNAME="})
	first := summer.start(t, nil, env...)
	wantSum(t, first, summer.start(t, nil, env...))
	wantWarnings(t, first, names...)
}

func TestRanksWithDifferentAliasesSettle(t *testing.T) {
	files := filepath.Join("..", "internal", "plan", "msccl", "testdata", "allreduce-pair.xml")
	first := summer.start(t, nil, "NCCL_MAX_NCHANNELS=8", "NCCL_NET=IB", "MSCCL_XML_FILES="+files,
		"NCCL_TUNER_CONFIG_FILE="+writeRules(t, "allreduce,0,1K,tree,ll,-1,-1,-1"))
	second := summer.start(t, nil, "NCCL_MAX_NCHANNELS=4", "NCCL_P2P_DISABLE=1", "NCCL_PROTO=^LL")
	wantSum(t, first, second)
	wantWarnings(t, first, "SHOAL_MAX_BLOCKS=4", "SHOAL_NET=auto", "SHOAL_P2P_DISABLE=1", "SHOAL_PROTO=ll128,simple",
		"SHOAL_MSCCL_ENABLE=0", "without NCCL_TUNER_CONFIG_FILE")
	wantWarnings(t, second)
}

// In each script, $n is 1 or 2. The machines' only link is "wire$n", which starts with no address.
func TestEveryNetworkOfNCCLsServes(t *testing.T) {
	const (
		linkLocal = "ip address add fe80::$n/64 dev wire$n nodad; "
		ipv4      = "ip address add 10.78.0.$n/24 dev wire$n; "
		// An interface that leads nowhere. It has a carrier once its other end is up.
		deadEnd = `dead() { ip link add $1 up type veth peer name end-$1; ip address add $2 dev $1 $3; }; `
		eight   = "for i in 0 1 2 3 4 5 6 7; do "
	)
	for name, c := range map[string]struct{ script, env string }{
		"only IPv6":                  {"ip address add fd78::$n/64 dev wire$n nodad", ""},
		"only link-local":            {linkLocal, ""},
		"link-local beside a bridge": {linkLocal + "dead docker0 172.17.0.1/16; ip link set end-docker0 up", ""},
		"link-local by name":         {linkLocal + "dead eth0 10.$n.0.1/24; ip link set end-eth0 up", "NCCL_SOCKET_IFNAME=wire"},
		"one link-local address twice": {
			linkLocal + "dead ib0 fe80::$n/64 nodad; ip link set end-ib0 up", "NCCL_COMM_ID=[fe80::1%wire1]:4000",
		},
		"a label":              {"ip address add 10.78.0.$n/24 dev wire$n label wire$n:1", "NCCL_SOCKET_IFNAME=^=lo,wire1,wire2"},
		"point to point":       {"ip address add 10.78.0.$n peer 10.78.0.$((3-n)) dev wire$n", ""},
		"rails without cables": {ipv4 + eight + "dead ib$i 10.$n.$i.1/24; done", ""},
		"rails that lead nowhere": {
			ipv4 + eight + "dead ib$i 10.$n.$i.1/24; ip link set end-ib$i up; done", "NCCL_SOCKET_IFNAME=^lo,end",
		},
		"the rendezvous's subnet": {
			ipv4 + eight + "dead ib$i 10.$n.$i.1/24; ip link set end-ib$i up; done", "NCCL_COMM_ID=10.78.1:4000",
		},
		"the rendezvous's family": {ipv4, "NCCL_COMM_ID=10.78.0.1:4000 NCCL_SOCKET_FAMILY=AF_INET6"},
	} {
		t.Run(name, func(t *testing.T) {
			machines := []machine{newMachine(t), newMachine(t)}
			for _, m := range machines {
				m.shell("echo 1 >/proc/sys/net/ipv6/conf/default/addr_gen_mode") // no link-local addresses but the script's
			}
			machines[1].shell("ip link add spare type bridge") // so that the two ends differ in number as in name
			machines[0].shell("ip link add wire1 up type veth peer name wire2 netns %d", machines[1].holder.pid())
			machines[1].shell("ip link set wire2 up")
			for i, m := range machines {
				// The kernel reports a carrier up to a second late.
				m.shell(`n=%d; %s; for try in $(seq 100); do ip link show wire$n | grep -q "state UP" && break; sleep 0.05; done`,
					i+1, strings.TrimSuffix(deadEnd+c.script, "; "))
			}
			env := slices.Concat([]string{"SHOAL_SOCKET_IFNAME=", "SHOAL_TIMEOUT=15s"}, strings.Fields(c.env))
			wantSum(t, summer.start(t, machines[0].enter(), env...), summer.start(t, machines[1].enter(), env...))
		})
	}
}

func TestAHostWithoutANetworkServes(t *testing.T) {
	for name, script := range map[string]string{
		"only loopback":   "true",
		"only link-local": "ip address flush dev lo; ip link add eth0 up type veth peer name end; ip link set end up; ip address add fe80::1/64 dev eth0 nodad",
	} {
		t.Run(name, func(t *testing.T) {
			m := newMachine(t)
			m.shell("%s", script)
			env := []string{"SHOAL_SOCKET_IFNAME=", "SHOAL_TIMEOUT=15s", "NCCL_SHM_DISABLE=1"}
			wantSum(t, summer.start(t, m.enter(), env...), summer.start(t, m.enter(), env...))
		})
	}
}
