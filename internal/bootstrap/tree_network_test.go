package bootstrap

import (
	"context"
	"encoding/hex"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/shoal/shoal/internal/bootstrap/socket"
	"github.com/shoal/shoal/internal/bootstrap/wire"
	"github.com/shoal/shoal/internal/config"
)

const crowdMachines = 4

// joinAsCrowd plays all the ranks of one machine, whose number is in RANK.
func joinAsCrowd(ctx context.Context, cfg *config.Config, hexIDs string) error {
	const each = treeSize / crowdMachines
	var ids []ID
	for word := range strings.FieldsSeq(hexIDs) {
		id, _ := hex.DecodeString(word)
		ids = append(ids, ID(id))
	}
	machine, _ := strconv.Atoi(os.Getenv("RANK"))
	return errors.Join(together(each, func(i int) error {
		g, err := JoinScalable(ctx, cfg, ids, machine*each+i, treeSize)
		if err != nil {
			return err
		}
		defer func() { _ = g.Close(nil) }()
		if hostCount(g) != crowdMachines {
			return fmt.Errorf("there are %d hosts", hostCount(g))
		}
		g.Serve(func(question []byte) []byte { return question })
		if err := gatherRanks(ctx, g); err != nil {
			return err
		}
		return errors.Join(checkRelayAddress(g), askAStranger(ctx, g), gatherRanks(ctx, g))
	})...)
}

// checkRelayAddress wants the network that led to the root first, though "ib0" looks better.
func checkRelayAddress(g *Group) error {
	if !g.proven.IsValid() {
		return nil
	}
	sockets, address := joiner{cfg: g.cfg, proven: g.proven}.listenAsRelay(g.key)
	defer sockets.StopListening()
	d := wire.NewDecoder([]byte(address))
	d.Text()
	offered := decodeAddresses(d)
	if i := slices.IndexFunc(offered, func(a netip.AddrPort) bool { return a.Addr() == g.proven }); i > 0 || len(offered) == 0 {
		return fmt.Errorf("a relay that came from %v offers %v", g.proven, offered)
	}
	return nil
}

// askAStranger wants a question to a machine that is new to the rank to go straight to an address that works.
func askAStranger(ctx context.Context, g *Group) error {
	if g.Rank() != treeSize-1 {
		return nil
	}
	const stranger = treeSize / 2
	g.mu.Lock()
	delete(g.reached, g.members[stranger].machine) // among so few machines, a rank has neighbours on all
	g.mu.Unlock()
	first := g.endpointsOf(stranger, forQuestion, g.guessAddress(stranger, forQuestion))[0]
	conn, err := socket.Dial(ctx, g.keyOf(stranger), []socket.Endpoint{first})
	if err != nil {
		return err
	}
	_, err = g.Ask(ctx, stranger, nil)
	return errors.Join(err, conn.Close())
}

func TestATreeAcrossMachines(t *testing.T) {
	t.Parallel()
	n := newNetwork(t, crowdMachines)
	for _, c := range []struct {
		ids     int
		setting string
	}{
		{1, "NCCL_COMM_ID=" + net.JoinHostPort(n.address(0), "4000")},
		{crowdMachines, "UNSET="},
		{1, "NCCL_SOCKET_IFNAME=fabric"},
	} {
		job, command := n.start(allBut(crowdMachines), c.setting), "crowd"
		for _, maker := range job[:c.ids] {
			maker.tell("id")
			command += " " + receive(t, maker.lines)
		}
		job.tell(command)
		job.expect("done")
	}
}
