package test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/shoal/shoal"
)

// resetConnections answers the machine's established connections with resets, and new ones too if asked.
func (m machine) resetConnections(refuseNew bool) {
	rule := "iifname fabric meta l4proto tcp reject with tcp reset"
	if !refuseNew {
		var ports []string
		for line := range strings.Lines(m.shell("ss -Htn state established")) {
			fields := strings.Fields(line)
			_, local, _ := strings.Cut(fields[2], ":")
			_, remote, _ := strings.Cut(fields[3], ":")
			ports = append(ports, remote+" . "+local)
		}
		rule = fmt.Sprintf("tcp sport . tcp dport { %s } reject with tcp reset", strings.Join(ports, ", "))
	}
	m.shell(`nft 'add table inet reset_; add chain inet reset_ in { type filter hook input priority 0; };
		add rule inet reset_ in tcp flags & rst == 0 %s'`, rule)
}

func TestAResetConnectionIsNamed(t *testing.T) {
	t.Parallel()
	for name, refuseNew := range map[string]bool{"once": false, "by a firewall": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			near, far := newMachinePair(t)
			c := openOn([]machine{near, far}, pairSettings...)
			wait := c.start(cue{Act: sumForever, Count: 1024})
			time.Sleep(underWay)
			near.resetConnections(refuseNew)
			far.resetConnections(refuseNew)
			for rank, e := range c.within(4*time.Second, wait) {
				if !e.is(shoal.ErrRankLost) || strings.Contains(e.Message, "exited or was killed") ||
					!strings.Contains(e.Message, "the connection from 10.79.0.") {
					t.Errorf("rank %d: %q", rank, e.Message)
				}
			}
		})
	}
}

func TestAResetHeartbeatIsMadeAgain(t *testing.T) {
	t.Parallel()
	near, far := newMachinePair(t)
	setting, await := logTo(t)
	c := openOn([]machine{near, far}, append(pairSettings, setting, peerTimeoutSetting)...)
	near.resetConnections(false) // no data has moved, so that has no connection yet
	far.resetConnections(false)
	await(processPatience, "was reset, and has been made again")
	c.succeed(cue{Act: sumOnce, Count: 1024, Delay: underWay})

	wait := c.start(cue{Act: awaitError}, 0)
	c.processes[1].kill()
	c.wantWords(c.within(time.Second, wait), "exited or was killed")
}
