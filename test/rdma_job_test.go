package test

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/shoal/shoal"
	"github.com/shoal/shoal/internal/device/devicetest"
	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/device/emulator"
	"github.com/shoal/shoal/internal/net/verbs/softroce"
)

// rdmaStep is a collective, or puts, or a suspension, or else sends between all ranks and a barrier.
type rdmaStep struct {
	Trial          *trial
	Puts, Suspends bool
}

const sentBytes = 300_001

// rdmaHost says how joining went, and then how each step did: "" is a success.
var rdmaHost = defineRole("rdma-host", func() error {
	orders, _ := listen[hostOrders]()
	if slices.Contains(slices.Collect(maps.Values(orders.Engines)), onGPU) {
		options := emulatorOptions()
		options.GPUDirect = driver.GPUDirect{PeerMemory: true, NeedsFlush: true, NeedsFence: true}
		gpu, err := emulator.New(options) // even beside a real GPU, which the guest would not have
		if err != nil {
			return err
		}
		devicetest.UseDriver(gpu)
	}
	w, err := joinRanks(orders)
	for err == nil {
		say("")
		step, more := listen[rdmaStep]()
		if !more {
			return w.close()
		}
		err = errors.Join(w.try(func(m *member) error {
			if m.used = 0; step.Trial != nil {
				return m.play(*step.Trial)
			} else if step.Suspends {
				return errors.Join(m.Suspend(background), m.Resume(background))
			} else if step.Puts && m.device != nil && os.Getenv("NCCL_NET_GDR_LEVEL") != "" {
				return playAccesses(m, 7, 3, "GPUDirect")
			} else if step.Puts {
				return playAccesses(m, 7, 3)
			}
			var group shoal.Group
			check, err := postAll(m, &group, []int{sentBytes})
			return errors.Join(err, group.Run(background), check(), m.Barrier(background))
		})...)
	}
	say(err.Error())
	listen[bool]() // a rank that left at once would be taken for the cause
	return w.close()
})

func joinRanks(orders hostOrders) (w *world, err error) {
	var joining sync.WaitGroup
	var mu sync.Mutex
	w = new(world)
	for rank, e := range orders.Engines {
		joining.Go(func() {
			comm, failure := shoal.Join(background, orders.ID, rank, orders.Size, map[engine][]shoal.CommOption{onGPU: {shoal.OnGPU(0)}}[e]...)
			var m *member
			if failure == nil {
				m, failure = newMember(comm, e, 0, defaultMemory)
			}
			mu.Lock()
			defer mu.Unlock()
			if err = errors.Join(err, failure); failure == nil {
				w.ranks = append(w.ranks, m)
			}
		})
	}
	joining.Wait()
	return w, err
}

// rdmaJob is two hosts, with an adapter each. The last rank is alone on the second.
type rdmaJob struct {
	*testing.T
	hosts [2]*process
}

// rdmaSite describes a job. What is for the second host alone is its fault.
type rdmaSite struct {
	engines     []engine
	variables   string
	secondLimit uint64 // ulimit -l, unless it is zero
	secondOnly  string // variables
}

func (s rdmaSite) start(t *testing.T) *rdmaJob {
	t.Setenv("SHOAL_SOCKET_IFNAME", "=lo")
	id, err := shoal.NewID()
	must(t, err)
	j := &rdmaJob{T: t}
	for host := range j.hosts {
		orders := hostOrders{ID: id, Size: len(s.engines), Engines: map[int]engine{}}
		for rank, e := range s.engines {
			if (rank == len(s.engines)-1) == (host == 1) {
				orders.Engines[rank] = e
			}
		}
		var prefix []string
		variables := fmt.Sprintf("NCCL_HOSTID=host%d NCCL_DEBUG_FILE=/proc/self/fd/2 %s", host, strings.ReplaceAll(s.variables, "$ADAPTER", fmt.Sprint("rxe", host)))
		if softroce.Inside() {
			prefix = softroce.Container(host)
		}
		if host == 1 {
			if variables += " " + s.secondOnly; s.secondLimit != 0 {
				prefix = append(prefix, softroce.LimitLockedMemory(s.secondLimit)...)
			}
		}
		j.hosts[host] = rdmaHost.start(t, prefix, strings.Fields(variables)...)
		j.hosts[host].tell(orders)
	}
	return j
}

func (s rdmaSite) join(t *testing.T) *rdmaJob {
	j := s.start(t)
	j.succeeds()
	return j
}

func (j *rdmaJob) tell(step rdmaStep) *rdmaJob {
	for _, p := range j.hosts {
		p.tell(step)
	}
	return j
}

func (j *rdmaJob) succeeds() {
	j.Helper()
	if first, second := hear[string](j.hosts[0]), hear[string](j.hosts[1]); first+second != "" {
		j.Fatalf("the hosts say:\n%s\n%s", first, second)
	}
}

// fails wants an error from both hosts, with a match for each pattern.
func (j *rdmaJob) fails(patterns ...string) {
	j.Helper()
	for _, p := range j.hosts {
		wantMatches(j.T, hear[string](p), patterns...)
	}
	j.finish()
}

// finish returns the hosts' logs.
func (j *rdmaJob) finish() (log string) {
	j.Helper()
	for _, p := range j.hosts {
		_ = p.input.Close() // so that neither waits for the other's turn
	}
	for _, p := range j.hosts {
		p.finish()
		log += p.stderr.String()
	}
	return log
}

// bootGuest runs the calling test there.
func bootGuest(t *testing.T) {
	if softroce.Require(t); raceDetector {
		t.Skip("the race detector is too slow in the guest")
	}
	compileKernels(t)
	cache, err := os.UserCacheDir()
	must(t, err)
	kernels := filepath.Join(cache, "shoal")
	must(t, os.MkdirAll(kernels, 0o700))
	guest := softroce.Guest{Folders: []string{kernels}, Variables: []string{"XDG_CACHE_HOME=" + cache}}
	if ucx := os.Getenv("SHOAL_TEST_RDMA_UCX"); ucx != "" {
		guest.Folders, guest.Variables = append(guest.Folders, filepath.Dir(filepath.Dir(ucx))), append(guest.Variables, "SHOAL_UCX="+ucx)
	}
	guest.Run(t)
}

func wantMatches(t *testing.T, text string, patterns ...string) {
	t.Helper()
	t.Log(text)
	for _, pattern := range patterns {
		if !regexp.MustCompile(pattern).MatchString(text) {
			t.Errorf("that does not match %s", pattern)
		}
	}
}
