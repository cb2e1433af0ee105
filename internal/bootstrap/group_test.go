package bootstrap

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"slices"
	"strconv"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/shoal/shoal/internal/config"
)

func gatherRanks(ctx context.Context, g *Group) error {
	all, err := g.AllGather(ctx, []byte(strconv.Itoa(g.Rank())))
	if err == nil && len(all) != g.Size() {
		return fmt.Errorf("gathered %q", all)
	}
	for rank, part := range all {
		if string(part) != strconv.Itoa(rank) {
			return fmt.Errorf("gathered %q", all)
		}
	}
	return err
}

// wantGoodbyes expects ranks to have closed with their number as the final status.
func wantGoodbyes(t *testing.T, g *Group, count int) {
	t.Helper()
	heard := map[int]bool{g.Rank(): true}
	for range count {
		d := receive(t, g.Departures())
		if heard[d.Rank] || !d.Closed || !bytes.Equal(d.FinalStatus, []byte{byte(d.Rank)}) {
			t.Fatalf("rank %d heard %+v", g.Rank(), d)
		}
		heard[d.Rank] = true
	}
}

func TestAllGather(t *testing.T) {
	onBothTransports(t, func(t *testing.T, cfg *config.Config) {
		groups := local(t, cfg, 5)
		sizes := []int{0, 1 << 20, 1, 0, 70000}
		check(t, together(5, func(rank int) error {
			// Closing at once must not take the answer away from slower ranks.
			defer func() { _ = groups[rank].Close(nil) }()
			for range 20 {
				if err := gatherRanks(t.Context(), groups[rank]); err != nil {
					return err
				}
			}
			all, err := groups[rank].AllGather(t.Context(), bytes.Repeat([]byte{byte(rank)}, sizes[rank]))
			for from, part := range all {
				if !bytes.Equal(part, bytes.Repeat([]byte{byte(from)}, sizes[from])) {
					return fmt.Errorf("rank %d got wrong bytes from rank %d", rank, from)
				}
			}
			return err
		})...)
	})
}

func TestAllGatherNamesRanksThatDidNotCall(t *testing.T) {
	for _, c := range []struct{ present, absent []int }{{[]int{0, 2}, []int{1, 3}}, {[]int{1, 3}, []int{0, 2}}} {
		groups := local(t, settings(), 4)
		ctx := within(t, 200*time.Millisecond)
		for _, err := range together(2, func(i int) error { return gatherRanks(ctx, groups[c.present[i]]) }) {
			wantMissing(t, err, c.absent...)
		}
		for _, late := range c.absent {
			wantMissing(t, gatherRanks(t.Context(), groups[late]), c.absent...)
		}
		check(t, together(4, func(rank int) error { return gatherRanks(t.Context(), groups[rank]) })...)
	}
}

func TestAllGatherNamesADepartedRank(t *testing.T) {
	for leaver := range 3 {
		groups := local(t, settings(), 3)
		together(3, func(rank int) error {
			if rank == leaver {
				time.Sleep(20 * time.Millisecond)
				return groups[rank].Close(nil)
			}
			wantDeparted(t, gatherRanks(t.Context(), groups[rank]), leaver)
			return nil
		})
	}
}

func TestShareFile(t *testing.T) {
	id := newID(t, settings())
	groups, errs := joinAll(t, 5, func(rank int) (*Group, error) {
		cfg := settings()
		cfg.HostID = []string{"a", "b", "a", "b", "c"}[rank]
		return Join(t.Context(), cfg, id, rank, 5)
	})
	check(t, errs...)
	check(t, together(5, func(rank int) error {
		host := groups[rank].Peers()[rank].Host
		var own *os.File
		if rank == []int{0, 1, 4}[host] {
			fd, err := unix.MemfdCreate("test", unix.MFD_CLOEXEC)
			if err != nil {
				return err
			}
			own = os.NewFile(uintptr(fd), "test")
			_, _ = own.Write([]byte{byte(host)})
		}
		shared, err := groups[rank].ShareFile(t.Context(), own)
		if _ = own.Close(); err != nil {
			return err
		}
		defer func() { _ = shared.Close() }()
		var content [1]byte
		if _, err := shared.ReadAt(content[:], 0); err != nil || int(content[0]) != host {
			return fmt.Errorf("rank %d read %v, %w", rank, content, err)
		}
		return nil
	})...)

	for _, err := range together(5, func(rank int) error {
		_, err := groups[rank].ShareFile(t.Context(), nil)
		return err
	}) {
		wantText(t, err, "file to share")
	}
	_, err := groups[0].ShareFile(within(t, 20*time.Millisecond), os.Stdin)
	wantMissing(t, err, 2)
	_, err = groups[3].ShareFile(within(t, 20*time.Millisecond), nil)
	wantMissing(t, err, 1)
}

func TestSubgroup(t *testing.T) {
	onBothTransports(t, func(t *testing.T, cfg *config.Config) {
		parents := local(t, cfg, 6)
		closeAll([]*Group{parents[0], parents[3]})
		members := []int{4, 1, 5, 2}
		var generations [2][]*Group
		for i := range generations {
			var errs []error
			generations[i], errs = joinAll(t, 4, func(rank int) (*Group, error) {
				parent := parents[members[rank]]
				if i == 1 {
					defer func() { _ = parent.Close(nil) }()
				}
				return parent.Subgroup(t.Context(), "", members)
			})
			check(t, errs...)
		}
		for _, children := range generations {
			check(t, together(4, func(rank int) error {
				if children[rank].Rank() != rank || len(children[rank].Departures()) > 0 {
					return fmt.Errorf("child %d is rank %d, or has heard of a departure", rank, children[rank].Rank())
				}
				return gatherRanks(t.Context(), children[rank])
			})...)
		}
	})
}

func TestSubgroupErrorsUseTheParentsRanks(t *testing.T) {
	groups := local(t, settings(), 4)
	_, err := groups[3].Subgroup(within(t, 200*time.Millisecond), "", []int{3, 2, 0})
	wantMissing(t, err, 0, 2)
	check(t, groups[2].Close(nil))
	_, err = groups[3].Subgroup(t.Context(), "", []int{3, 2})
	wantDeparted(t, err, 2)
	for _, members := range [][]int{nil, {0, 1}, {3, 3}, {3, 4}, {-1, 3}} {
		if _, err := groups[3].Subgroup(t.Context(), "", members); err == nil {
			t.Errorf("members %v were accepted", members)
		}
	}
}

func TestDialAndAccept(t *testing.T) {
	onBothTransports(t, func(t *testing.T, cfg *config.Config) {
		groups := local(t, cfg, 2)
		for tag := range uint64(3) {
			conn, err := groups[0].Dial(t.Context(), 1, tag<<62)
			check(t, err)
			if _, isTCP := conn.(*net.TCPConn); isTCP != cfg.SHMDisable {
				t.Errorf("got a %T", conn)
			}
			_, err = conn.Write([]byte{byte(tag)})
			check(t, err, conn.Close())
		}
		check(t, groups[0].Close(nil))
		for _, tag := range []uint64{2, 0, 1} {
			conn, err := groups[1].Accept(t.Context(), 0, tag<<62)
			check(t, err)
			got, err := io.ReadAll(conn)
			if check(t, err, conn.Close()); !bytes.Equal(got, []byte{byte(tag)}) {
				t.Errorf("tag %d carried %v", tag, got)
			}
		}
		_, err := groups[1].Accept(within(t, time.Millisecond), 1, 0)
		wantMissing(t, err, 1)
		_, err = groups[1].Accept(t.Context(), 0, 0)
		wantDeparted(t, err, 0)
		_, err = groups[1].Dial(t.Context(), 0, 0)
		wantDeparted(t, err, 0)
		_, err = groups[1].Dial(t.Context(), 2, 0)
		wantText(t, err, "no rank 2")
	})
}

func TestAsk(t *testing.T) {
	groups := local(t, overTCP(), 2)
	_, err := groups[0].Ask(t.Context(), 1, nil)
	wantText(t, err, "takes no questions")
	groups[1].Serve(bytes.ToUpper)
	if answer, err := groups[0].Ask(t.Context(), 1, []byte("who")); err != nil || string(answer) != "WHO" {
		t.Errorf("got %q, %v", answer, err)
	}
}

func TestAnnouncementsArriveOnceAndBeforeTheGoodbye(t *testing.T) {
	groups := local(t, settings(), 20)
	groups[7].Announce(0, []byte("first"))
	groups[7].Announce(0, []byte("second"))
	check(t, groups[7].Close([]byte{7}))
	for _, g := range slices.Delete(slices.Clone(groups), 7, 8) {
		wantGoodbyes(t, g, 1)
		if waiting := len(g.Announcements()); waiting != 2 {
			t.Fatalf("rank %d has %d announcements", g.Rank(), waiting)
		}
		if first := <-g.Announcements(); string(first) != "first" {
			t.Errorf("rank %d got %q first", g.Rank(), first)
		}
	}
}

// A goodbye that is lost because its bearers leave too would look like a crash.
func TestNoGoodbyeIsLost(t *testing.T) {
	for seed := range uint64(8) {
		random := rand.New(rand.NewPCG(seed, 0))
		size := 12 + random.IntN(24)
		groups := local(t, []*config.Config{settings(), overTCP()}[seed%2], size)
		order := random.Perm(size)
		for gone := 0; gone < size-1; {
			wave := order[gone:][:1+random.IntN(size-1-gone)]
			check(t, together(len(wave), func(i int) error { return groups[wave[i]].Close([]byte{byte(wave[i])}) })...)
			gone += len(wave)
			for _, rank := range order[gone:] {
				wantGoodbyes(t, groups[rank], len(wave))
			}
		}
	}
}

func TestCloseEndsCalls(t *testing.T) {
	groups := local(t, settings(), 3)
	g := groups[1]
	calls := []func() error{
		func() error { return gatherRanks(t.Context(), g) },
		func() error { _, err := g.Accept(t.Context(), 0, 0); return err },
		func() error { _, err := g.ShareFile(t.Context(), nil); return err },
		func() error { _, err := g.Subgroup(t.Context(), "", []int{1, 2}); return err },
	}
	time.AfterFunc(50*time.Millisecond, func() { _ = g.Close(nil) })
	for range 2 {
		for _, err := range together(len(calls), func(i int) error { return calls[i]() }) {
			wantError(t, err, ErrClosed)
		}
	}
	check(t, g.Close(nil))
	g.Announce(0, nil)
	if _, open := <-g.Departures(); open {
		t.Error("Departures is still open")
	}
}

func TestCyclesLeaveNoDescriptor(t *testing.T) {
	onBothTransports(t, func(t *testing.T, cfg *config.Config) {
		before := descriptors(t)
		for range 30 {
			groups, err := Local(t.Context(), cfg, 4)
			check(t, err)
			unaccepted, err := groups[0].Dial(t.Context(), 1, 0)
			check(t, err, unaccepted.Close())
			check(t, together(4, func(rank int) error {
				return errors.Join(gatherRanks(t.Context(), groups[rank]), groups[rank].Close(nil))
			})...)
		}
		if after := descriptors(t); after > before {
			t.Errorf("%d descriptors became %d", before, after)
		}
	})
}
