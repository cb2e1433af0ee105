package bootstrap

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"net"
	"net/netip"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/shoal/shoal/internal/bootstrap/socket"
	"github.com/shoal/shoal/internal/bootstrap/wire"
	"github.com/shoal/shoal/internal/config"
)

func newID(t *testing.T, cfg *config.Config) ID {
	t.Helper()
	id, err := NewID(cfg)
	check(t, err)
	return id
}

// addressedID is an ID that rank 0 serves. A loopback address only names an abstract socket.
func addressedID(t *testing.T, cfg *config.Config) ID {
	addressed := *cfg
	addressed.CommID = "127.0.0.1:" + freePort(t)
	return newID(t, &addressed)
}

// freePort keeps the port, so that no other run of these tests gets the same.
func freePort(t *testing.T) string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	check(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	_, port, _ := net.SplitHostPort(listener.Addr().String())
	return port
}

// fromElsewhere makes ranks take the ID for another machine's, so that they come over TCP.
func fromElsewhere(t *testing.T, id ID) rendezvousPoint {
	i, err := decodeID(id)
	check(t, err)
	i.machine = "elsewhere"
	m := i.point()
	m.local = socket.Local(rand.Text())
	return m
}

func withBothKindsOfID(t *testing.T, test func(*testing.T, ID)) {
	t.Run("made", func(t *testing.T) { test(t, newID(t, settings())) })
	t.Run("addressed", func(t *testing.T) { test(t, addressedID(t, settings())) })
}

func joinAll(t *testing.T, n int, join func(i int) (*Group, error)) ([]*Group, []error) {
	groups := make([]*Group, n)
	t.Cleanup(func() { closeAll(groups) })
	return groups, together(n, func(i int) (err error) {
		groups[i], err = join(i)
		return err
	})
}

func TestRanksJoinInAnyOrder(t *testing.T) {
	withBothKindsOfID(t, func(t *testing.T, id ID) {
		groups, errs := joinAll(t, 4, func(rank int) (*Group, error) {
			time.Sleep(time.Duration(3-rank) * 10 * time.Millisecond)
			return Join(t.Context(), settings(), id, rank, 4)
		})
		check(t, errs...)
		hostname, _ := os.Hostname()
		for rank, g := range groups {
			if want := slices.Repeat([]Peer{{Hostname: hostname, PID: os.Getpid()}}, 4); g.Rank() != rank || !slices.Equal(g.Peers(), want) {
				t.Errorf("rank %d is rank %d with peers %v", rank, g.Rank(), g.Peers())
			}
			if len(g.Addresses()) > 0 {
				t.Errorf("a rank on one host listens on %v", g.Addresses())
			}
		}
	})
}

func TestHostsFollowSettings(t *testing.T) {
	id := newID(t, settings())
	groups, errs := joinAll(t, 5, func(rank int) (*Group, error) {
		cfg := settings()
		cfg.HostID, cfg.SHMDisable = []string{"b", "", "b", "b", ""}[rank], rank == 3
		return Join(t.Context(), cfg, id, rank, 5)
	})
	check(t, errs...)
	for rank, want := range []int{0, 1, 0, 2, 1} {
		if got := groups[0].Peers()[rank]; got.Host != want || got.Process != 0 {
			t.Errorf("rank %d is %+v, want host %d in process 0", rank, got, want)
		}
	}
}

func TestContradictionsFailEveryRank(t *testing.T) {
	for name, c := range map[string]struct {
		ranks, sizes []int
		text         string
	}{
		"rank twice":   {[]int{0, 1, 1, 3}, []int{4, 4, 4, 4}, "both rank 1 (pid"},
		"rank 0 twice": {[]int{0, 0, 2, 3}, []int{4, 4, 4, 4}, "both rank 0 (pid"},
		"sizes":        {[]int{0, 1, 2, 3}, []int{4, 3, 4, 4}, "the same size"},
	} {
		t.Run(name, func(t *testing.T) {
			withBothKindsOfID(t, func(t *testing.T, id ID) {
				_, errs := joinAll(t, 4, func(i int) (*Group, error) {
					time.Sleep(time.Duration(i/3) * 50 * time.Millisecond) // the last comes after the conflict
					return Join(t.Context(), settings(), id, c.ranks[i], c.sizes[i])
				})
				for _, err := range errs {
					wantError(t, err, ErrConflict)
					wantText(t, err, c.text)
				}
			})
		})
	}
}

func TestAbsentRanksAreNamed(t *testing.T) {
	for _, c := range []struct{ present, absent []int }{{[]int{0, 2}, []int{1, 3}}, {[]int{1, 2, 3}, []int{0}}} {
		withBothKindsOfID(t, func(t *testing.T, id ID) {
			t.Parallel()
			ctx := within(t, 300*time.Millisecond)
			_, errs := joinAll(t, len(c.present), func(i int) (*Group, error) { return Join(ctx, settings(), id, c.present[i], 4) })
			for _, err := range errs {
				wantMissing(t, err, c.absent...)
			}
		})
	}
}

func TestOneRankGivingUpEndsTheRendezvous(t *testing.T) {
	for quitter := range 2 {
		withBothKindsOfID(t, func(t *testing.T, id ID) {
			t.Parallel()
			cancelled, cancel := context.WithCancel(t.Context())
			time.AfterFunc(300*time.Millisecond, cancel)
			_, errs := joinAll(t, 2, func(rank int) (*Group, error) {
				if rank == quitter {
					return Join(cancelled, settings(), id, rank, 3)
				}
				return Join(t.Context(), settings(), id, rank, 3)
			})
			wantError(t, errs[quitter], context.Canceled)
			wantDeparted(t, errs[1-quitter], quitter)
		})
	}
}

func TestOneRanksBadInterfaceIsEveryonesError(t *testing.T) {
	id := newID(t, settings())
	_, errs := joinAll(t, 3, func(rank int) (*Group, error) {
		cfg := overTCP()
		if rank == 1 {
			cfg.SocketIfname = "=nonesuch"
		}
		return Join(t.Context(), cfg, id, rank, 3)
	})
	for _, err := range errs {
		wantText(t, err, `SHOAL_SOCKET_IFNAME="=nonesuch"`, "lo 127.0.0.1")
	}
	wantText(t, errs[0], "rank 1 (pid")
}

func TestAnIDServesOnceAndExpires(t *testing.T) {
	used := newID(t, settings())
	g, err := Join(t.Context(), settings(), used, 0, 1)
	check(t, err, g.Close(nil))

	brief := settings()
	brief.Timeout = time.Millisecond
	expired := newID(t, brief)
	time.Sleep(200 * time.Millisecond)
	for _, id := range []ID{used, expired} {
		_, err := Join(t.Context(), settings(), id, 0, 1)
		wantText(t, err, "an ID serves once")
	}
}

func TestBadArguments(t *testing.T) {
	_, err := Join(t.Context(), settings(), ID{}, 0, 1)
	wantText(t, err, "not an ID")
	id := addressedID(t, settings())
	_, err = Join(t.Context(), settings(), id, 2, 2)
	wantText(t, err, "use 0 to 1")
	_, err = Local(t.Context(), settings(), 0)
	wantText(t, err, "use 1 to")

	id[len(idMagic)]++
	_, err = Join(t.Context(), settings(), id, 0, 1)
	if version := (*VersionError)(nil); !errors.As(err, &version) || version.Theirs != WireVersion+1 {
		t.Errorf("got %v for an ID of the next version", err)
	}
}

func TestWrongSecretKeepsARankOut(t *testing.T) {
	id := addressedID(t, settings())
	ctx := within(t, 400*time.Millisecond)
	_, errs := joinAll(t, 2, func(rank int) (*Group, error) {
		cfg := settings()
		cfg.Secret = []string{"one", "other"}[rank]
		return Join(ctx, cfg, id, rank, 2)
	})
	wantMissing(t, errs[0], 1)
	wantText(t, errs[0], "SHOAL_SECRET")
	wantError(t, errs[1], ErrSecret)
}

func TestStrayConnectionsNeitherJoinNorDelay(t *testing.T) {
	m := fromElsewhere(t, newID(t, settings()))
	stray := func(endpoint socket.Endpoint) {
		for i := range 200 {
			conn, err := net.Dial(endpoint.Network, endpoint.Address)
			check(t, err)
			t.Cleanup(func() { _ = conn.Close() })
			_, _ = conn.Write([]byte([]string{"", "GET / HTTP/1.1\r\n", randomBytes(500), "SHOAL\x00"}[i%4]))
		}
		if _, err := socket.Dial(t.Context(), wire.NewKey("another job", ""), []socket.Endpoint{endpoint}); !socket.Refused(err) {
			t.Errorf("another job got %v", err)
		}
	}
	stray(m.remote[0])
	ctx := within(t, 3*time.Second)
	groups, errs := joinAll(t, 2, func(rank int) (*Group, error) { return m.join(ctx, overTCP(), rank, 2) })
	check(t, errs...)
	stray(groups[1].endpointsOf(0, forData, netip.Addr{})[0])
	stray(groups[0].endpointsOf(0, forData, netip.Addr{})[0])
	check(t, together(2, func(rank int) error { return gatherRanks(within(t, 3*time.Second), groups[rank]) })...)
}

func TestIPv6(t *testing.T) {
	cfg := overTCP()
	cfg.SocketFamily = config.IPv6
	id, err := NewID(cfg)
	if err != nil {
		t.Skipf("loopback has no IPv6: %v", err)
	}
	m := fromElsewhere(t, id)
	groups, errs := joinAll(t, 3, func(rank int) (*Group, error) { return m.join(t.Context(), cfg, rank, 3) })
	check(t, errs...)
	if address := groups[0].addresses[2][0]; !address.Addr().Is6() {
		t.Errorf("rank 2 listens on %v", address)
	}
}

func TestManyRanksOverTCP(t *testing.T) {
	size, limit := 256, 5*time.Second
	if raceDetector || testing.Short() {
		size, limit = 64, waitLimit
	}
	before, start, used := descriptors(t), time.Now(), processorTime(t)
	m := fromElsewhere(t, newID(t, settings()))
	groups, errs := joinAll(t, size, func(rank int) (*Group, error) { return m.join(t.Context(), overTCP(), rank, size) })
	check(t, errs...)
	// Processor time, unlike the clock, does not depend on what else the machine is doing.
	used, perRank := processorTime(t)-used, (descriptors(t)-before)/size
	t.Logf("%d ranks joined in %v, using %v of processor time and %d descriptors each", size, time.Since(start), used, perRank)
	if used > limit || perRank > 24 {
		t.Errorf("want at most %v and 24", limit)
	}
	check(t, together(size, func(rank int) error { return gatherRanks(t.Context(), groups[rank]) })...)

	start = time.Now()
	check(t, together(size-1, func(rank int) error { return groups[rank].Close([]byte{byte(rank)}) })...)
	wantGoodbyes(t, groups[size-1], size-1)
	t.Logf("the last rank had every goodbye after %v", time.Since(start))
}

func FuzzDecoders(f *testing.F) {
	id, _ := idContents{name: "name", addresses: listenerAddresses(nil)}.encode()
	f.Add(id[:])
	f.Add(describeSelf(settings()).encode())
	f.Add(request{forData, 3, 1 << 60}.frame())
	f.Fuzz(func(t *testing.T, data []byte) {
		var id ID
		copy(id[:], data)
		_, _ = decodeID(id)
		if m, err := decodeMember(data); err == nil {
			if again, err := decodeMember(m.encode()); err != nil || again != m {
				t.Errorf("%+v became %+v, %v", m, again, err)
			}
		}
		if r, err := readRequest(bytes.NewReader(data), 4); err == nil && (r.from < 0 || r.from > 3) {
			t.Errorf("accepted a request from rank %d of 4", r.from)
		}
	})
}

func BenchmarkLocal8(b *testing.B) {
	for b.Loop() {
		groups, err := Local(b.Context(), settings(), 8)
		check(b, err)
		closeAll(groups)
	}
}
