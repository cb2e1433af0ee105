package bootstrap

import (
	"bytes"
	"context"
	"crypto/rand"
	"fmt"
	"net"
	"slices"
	"strconv"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/shoal/shoal/internal/bootstrap/rendezvous"
	"github.com/shoal/shoal/internal/bootstrap/socket"
	"github.com/shoal/shoal/internal/bootstrap/wire"
)

// treeSize is enough for relays below relays.
const treeSize = SmallGroup + 2*rendezvous.FanOut

func allBut(size int, absent ...int) (ranks []int) {
	for rank := range size {
		if !slices.Contains(absent, rank) {
			ranks = append(ranks, rank)
		}
	}
	return ranks
}

// joinRanks returns the groups and errors in the order of the ranks.
func joinRanks(ctx context.Context, t *testing.T, ids []ID, ranks []int, size int) ([]*Group, []error) {
	return joinAll(t, len(ranks), func(i int) (*Group, error) { return JoinScalable(ctx, settings(), ids, ranks[i], size) })
}

func newIDs(t *testing.T, n int) (ids []ID) {
	for range n {
		ids = append(ids, newID(t, settings()))
	}
	return ids
}

// withTrees has one root that refers ranks to each other, then IDs whose processes relay for each other too.
func withTrees(t *testing.T, test func(*testing.T, []ID)) {
	for _, n := range []int{1, 2 + rendezvous.FanOut} {
		t.Run(fmt.Sprint(n, " IDs"), func(t *testing.T) { test(t, newIDs(t, n)) })
	}
}

func TestSharesAreNCCLs(t *testing.T) {
	var got []int
	for rank := range 8 {
		got = append(got, shareOf(rank, 8, 3))
	}
	if want := []int{0, 0, 0, 1, 1, 1, 2, 2}; !slices.Equal(got, want) || shareOf(1, 2, 5) != 1 {
		t.Errorf("got %v, want %v", got, want)
	}
}

func TestMachinesMergeByTheSocketsThatTheyReach(t *testing.T) {
	members := []member{
		{machine: "a", nearRoot: 1}, {machine: "b", nearRoot: 2}, {machine: "c", nearRoot: 2}, {machine: "c", nearRoot: 1},
		{machine: "d", nearRoot: 3}, {machine: "e"}, {machine: "f"}, {machine: "b"},
	}
	mergeMachines(members)
	var got []int
	for _, peer := range locate(members) {
		got = append(got, peer.Machine)
	}
	if want := []int{0, 0, 0, 0, 1, 2, 3, 0}; !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func TestATreeJoinsAndSpendsEveryID(t *testing.T) {
	withTrees(t, func(t *testing.T, ids []ID) {
		groups, errs := joinRanks(t.Context(), t, ids, allBut(treeSize), treeSize)
		check(t, errs...)
		check(t, together(treeSize, func(rank int) error { return gatherRanks(t.Context(), groups[rank]) })...)
		for _, id := range ids {
			_, err := Join(t.Context(), settings(), id, 0, 1)
			wantText(t, err, "an ID serves once")
		}
	})
}

func TestATreeJoinsWhenItsHolderComesLast(t *testing.T) {
	id := addressedID(t, settings())
	_, errs := joinAll(t, treeSize, func(rank int) (*Group, error) {
		if rank == 0 {
			time.Sleep(200 * time.Millisecond)
		}
		return Join(t.Context(), overTCP(), id, rank, treeSize)
	})
	check(t, errs...)
}

func TestATreeNamesAbsentRanksAndTellsThemLater(t *testing.T) {
	withTrees(t, func(t *testing.T, ids []ID) {
		// With several IDs, nobody comes to the first or the last, nor to the second, which relays for the last.
		absent := append(allBut(16), allBut(treeSize)[treeSize-8:]...)
		_, errs := joinRanks(within(t, 2*time.Second), t, ids, allBut(treeSize, absent...), treeSize)
		for _, err := range errs {
			wantMissing(t, err, absent...)
		}
		time.Sleep(time.Second) // the diagnostic socket opens after the ranks have been answered
		for _, late := range []int{0, 8, treeSize - 1} {
			_, err := JoinScalable(t.Context(), settings(), ids, late, treeSize)
			wantText(t, err, "came after the rendezvous had failed (timed out waiting for ranks 0-15, 72-79")
		}
	})
}

func TestATreeNamesBothClaimantsOfARank(t *testing.T) {
	withTrees(t, func(t *testing.T, ids []ID) {
		_, errs := joinRanks(t.Context(), t, ids, append(allBut(treeSize, 3), 77), treeSize)
		for _, err := range errs {
			wantText(t, err, "both rank 77 (pid")
		}
	})
	time.Sleep(2 * time.Second) // the root waits that long for the ranks that a relay has told in its place
}

func TestRanksMustPassTheSameIDs(t *testing.T) {
	ids := newIDs(t, 2)
	lists := [][]ID{ids, {ids[1], ids[0]}}
	_, errs := joinAll(t, 2, func(rank int) (*Group, error) { return JoinScalable(t.Context(), settings(), lists[rank], rank, 2) })
	for _, err := range errs {
		wantError(t, err, ErrConflict)
		wantText(t, err, "different lists of IDs")
	}
}

func TestRepeatedAndAddressedIDsJoin(t *testing.T) {
	for _, id := range []ID{newID(t, settings()), addressedID(t, settings())} {
		_, errs := joinRanks(t.Context(), t, []ID{id, id, id}, allBut(3), 3)
		check(t, errs...)
	}
}

// startEarly starts a rank in a process of its own. It comes first, so it will relay for others.
func startEarly(t *testing.T, id ID, rank int) *rankProcess {
	p := startRank(t, rank, treeSize, nil, "SHOAL_SOCKET_IFNAME==lo")
	p.tell("id")
	receive(t, p.lines) // it has started
	p.tell(fmt.Sprintf("join %x", id))
	time.Sleep(500 * time.Millisecond)
	return p
}

func TestARelayThatDiesIsNamed(t *testing.T) {
	const victim = 33
	id := newID(t, settings())
	p := startEarly(t, id, victim)
	time.AfterFunc(2*time.Second, func() { _ = p.cmd.Process.Kill() })
	_, errs := joinRanks(t.Context(), t, []ID{id}, allBut(treeSize, 0, victim), treeSize)
	for _, err := range errs {
		wantDeparted(t, err, victim)
	}
}

func TestAStoppedRelayIsNamedAndNotTheRanksBehindIt(t *testing.T) {
	const victim = 33
	id := newID(t, settings())
	p := startEarly(t, id, victim)
	// The others wait for it in the second round, which ranks on several hosts have.
	ctx, ranks := within(t, 4*time.Second), allBut(treeSize, victim)
	_, errs := joinAll(t, len(ranks), func(i int) (*Group, error) {
		if i == len(ranks)-1 {
			time.Sleep(2 * time.Second)
			p.signal(syscall.SIGSTOP)
		}
		return Join(ctx, overTCP(), id, ranks[i], treeSize)
	})
	for _, err := range errs {
		wantMissing(t, err, victim)
	}
}

func TestRanksGoRoundAStoppedRelay(t *testing.T) {
	const victim = 33
	id := newID(t, settings())
	p := startEarly(t, id, victim)
	p.signal(syscall.SIGSTOP)
	// They could not complete the only round through it, and it has done its own part.
	_, errs := joinRanks(within(t, 8*time.Second), t, []ID{id}, allBut(treeSize, victim), treeSize)
	check(t, errs...)
}

func TestALeafThatGivesUpIsNamed(t *testing.T) {
	withTrees(t, func(t *testing.T, ids []ID) {
		ranks := allBut(treeSize, 0)
		_, errs := joinAll(t, len(ranks), func(i int) (*Group, error) {
			if i < len(ranks)-1 {
				return JoinScalable(t.Context(), settings(), ids, ranks[i], treeSize)
			}
			time.Sleep(time.Second)
			ctx, cancel := context.WithCancel(t.Context())
			time.AfterFunc(time.Second, cancel)
			return JoinScalable(ctx, settings(), ids, ranks[i], treeSize)
		})
		for _, err := range errs[:len(errs)-1] {
			wantDeparted(t, err, treeSize-1)
		}
	})
}

func TestTheProcessBehindAnIDIsNamedIfItDies(t *testing.T) {
	maker := startRank(t, 0, 1, nil, "SHOAL_SOCKET_IFNAME==lo")
	maker.tell("id")
	var second []byte
	_, err := fmt.Sscanf(receive(t, maker.lines), "%x", &second)
	check(t, err)
	ids := []ID{newID(t, settings()), ID(second)}
	time.AfterFunc(time.Second, func() { _ = maker.cmd.Process.Kill() })
	_, errs := joinRanks(t.Context(), t, ids, []int{0, 2}, 4)
	wantText(t, errs[0], fmt.Sprintf("the process that made ID 1 (pid %d on", maker.cmd.Process.Pid))
	wantText(t, errs[1], "the process that made ID 1")

	// One that has died before is passed over.
	ids[0] = newID(t, settings())
	_, errs = joinRanks(t.Context(), t, ids, allBut(4), 4)
	check(t, errs...)
}

func TestAllGatherInATree(t *testing.T) {
	groups := local(t, settings(), treeSize)
	// Ranks 0, 1 and 9 are the root and the relays above the last rank.
	absent := []int{0, 1, 9, 40}
	present, ctx := allBut(treeSize, absent...), within(t, 2*time.Second)
	for _, err := range together(len(present), func(i int) error { return gatherRanks(ctx, groups[present[i]]) }) {
		wantMissing(t, err, absent...)
	}
	for _, late := range absent {
		wantMissing(t, gatherRanks(t.Context(), groups[late]), absent...)
	}

	// The answer has many frames, and closing at once must not take them away from the ranks below.
	message := func(rank int) []byte { return bytes.Repeat([]byte{byte(rank % 20)}, 3000*(rank%20)) }
	check(t, together(treeSize, func(rank int) error {
		defer func() { _ = groups[rank].Close(nil) }()
		all, err := groups[rank].AllGather(t.Context(), message(rank))
		for from, part := range all {
			if !bytes.Equal(part, message(from)) {
				return fmt.Errorf("rank %d got wrong bytes from rank %d", rank, from)
			}
		}
		return err
	})...)
}

func TestATreeNamesADepartedRankAndShrinks(t *testing.T) {
	for _, leaver := range []int{0, 1, treeSize - 1} {
		groups, members := local(t, settings(), treeSize), allBut(treeSize, leaver)
		time.AfterFunc(200*time.Millisecond, func() { _ = groups[leaver].Close(nil) })
		children, errs := joinAll(t, len(members), func(i int) (*Group, error) {
			wantDeparted(t, gatherRanks(t.Context(), groups[members[i]]), leaver)
			return groups[members[i]].Subgroup(t.Context(), "", members)
		})
		check(t, errs...)
		closeAll(append(children, groups...))
	}
}

func TestALargeGroupLosesNoGoodbyeAndFewAnnouncementsSpread(t *testing.T) {
	groups := local(t, settings(), treeSize)
	stayers := []int{5, 6, 50}
	leavers := allBut(treeSize, stayers...)
	check(t, together(len(leavers), func(i int) error {
		groups[leavers[i]].Announce(0, []byte(strconv.Itoa(i)))
		return groups[leavers[i]].Close([]byte{byte(leavers[i])})
	})...)
	for _, rank := range stayers {
		wantGoodbyes(t, groups[rank], len(leavers))
		if heard := len(groups[rank].Announcements()); heard != 16 {
			t.Errorf("rank %d heard %d announcements", rank, heard)
		}
	}
}

func TestAnIDsProcessWaitsForRoomAtACrowdedRoot(t *testing.T) {
	t.Parallel()
	listener, err := socket.Endpoint{Network: "tcp", Address: "127.0.0.1:0"}.Listen()
	check(t, err)
	// With its queue full, the kernel ignores new connections for longer than one try lasts.
	check(t, socket.Control(listener.(*net.TCPListener), func(fd int) error { return syscall.Listen(fd, 0) }))
	filler, err := net.Dial("tcp", listener.Addr().String())
	check(t, err)
	check(t, filler.Close())
	listeners := []net.Listener{listener}
	contents := idContents{name: rand.Text(), machine: "another", addresses: listenerAddresses(listeners)}
	id, _ := contents.encode()
	opened := make(chan root)
	time.AfterFunc(5500*time.Millisecond, func() { opened <- contents.point().serve(settings(), listeners) })
	conn, err := dialID(within(t, waitLimit), hopOfID(id, 0, 16384))
	defer receive(t, opened).close(t.Context())
	check(t, err)
	check(t, conn.Close())
}

// A root takes few connections at a time, and holds each until the rank's relay has spoken. If that relay needed a new
// connection, it would wait behind the whole crowd.
func TestRelaysNeedNoNewConnectionToTheRoot(t *testing.T) {
	p := rendezvousPoint{key: wire.NewKey(rand.Text(), ""), local: socket.Local(rand.Text())}
	listener, err := p.local.Listen()
	check(t, err)
	counting := &countingListener{Listener: listener}
	r := p.serve(settings(), []net.Listener{counting})
	defer r.close(t.Context())
	_, errs := joinAll(t, treeSize, func(rank int) (*Group, error) { return p.join(t.Context(), settings(), rank, treeSize) })
	if check(t, errs...); counting.accepted.Load() != treeSize {
		t.Errorf("%d ranks made %d connections", treeSize, counting.accepted.Load())
	}
}

type countingListener struct {
	net.Listener
	accepted atomic.Int32
}

func (l *countingListener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if err == nil {
		l.accepted.Add(1)
	}
	return conn, err
}
