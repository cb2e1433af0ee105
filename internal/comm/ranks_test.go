package comm

import (
	"errors"
	"strings"
	"sync"
	"testing"
	"time"
	"unsafe"

	"github.com/shoal/shoal/internal/fault"
	"github.com/shoal/shoal/internal/net/plugin/plugintest"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/reduce"
)

type failer interface {
	Helper()
	Fatalf(format string, arguments ...any)
}

func must(t failer, err error) {
	t.Helper()
	if err != nil {
		t.Fatalf("%v", err)
	}
}

func wantFault(t *testing.T, err error, kind fault.Kind, words ...string) {
	t.Helper()
	if !errors.Is(err, fault.Sentinels[kind]) {
		t.Fatalf("got %v, want %v", err, fault.Sentinels[kind])
	}
	for _, word := range words {
		if !strings.Contains(err.Error(), word) {
			t.Errorf("%q is missing from: %v", word, err)
		}
	}
}

func localRanks(t testing.TB, size int) []*Comm {
	t.Helper()
	ranks, err := Local(t.Context(), size, nil)
	must(t, err)
	t.Cleanup(func() { must(t, onEach(ranks, (*Comm).Close)) })
	return ranks
}

func onEach(ranks []*Comm, run func(*Comm) error) error {
	errs := make([]error, len(ranks))
	var running sync.WaitGroup
	for rank, c := range ranks {
		running.Go(func() { errs[rank] = run(c) })
	}
	running.Wait()
	return errors.Join(errs...)
}

// eachTransport runs a test over shared memory, and with every rank as a host of its own, on loopback.
func eachTransport(t *testing.T, test func(t *testing.T)) {
	t.Run("shm", test)
	for _, net := range []string{"tcp", "ucx", "plugin"} {
		t.Run(net, func(t *testing.T) {
			if net == "plugin" { // whose links are those of verbs too
				t.Setenv("NCCL_NET_PLUGIN", plugintest.Build(t, 12).Path)
			}
			for name, value := range map[string]string{
				"SHOAL_NET": net, "NCCL_SHM_DISABLE": "1", "SHOAL_SOCKET_IFNAME": "=lo", "SHOAL_UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo",
			} {
				t.Setenv(name, value)
			}
			ranks, err := Local(t.Context(), 2, nil)
			if err != nil && strings.Contains(err.Error(), "cannot load UCX") {
				t.Skip(err)
			}
			must(t, err)
			if network := ranks[0].parts.links.network; network == nil || network.Plugin() != (net == "plugin") {
				t.Errorf("the ranks use the network %v", network)
			}
			must(t, onEach(ranks, (*Comm).Close))
			test(t)
		})
	}
}

func hostBuffer[T any](kind reduce.Type, elements []T) Buffer {
	return Buffer{Host: unsafe.Pointer(unsafe.SliceData(elements)), Count: len(elements), Traits: Traits{Type: kind, Made: true}}
}

func sendOf(data []byte, peer int, tag int32) *Request {
	return &Request{Collective: plan.Send, Root: peer, Src: hostBuffer(reduce.Uint8, data), Tagged: true, Tag: tag}
}

func recvOf(data []byte, peer int, tag int32, source *int32) *Request {
	return &Request{Collective: plan.Recv, Root: peer, Dst: hostBuffer(reduce.Uint8, data), Tagged: true, Tag: tag, Source: source}
}

func start(t testing.TB, c *Comm, r *Request) *Work {
	t.Helper()
	w := &Work{}
	must(t, c.Do(t.Context(), r, &Options{Handle: &w.Handle}))
	return w
}

func soon() time.Time { return time.Now().Add(20 * time.Millisecond) }
