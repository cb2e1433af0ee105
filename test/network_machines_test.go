package test

import (
	"cmp"
	"errors"
	"fmt"
	"math/rand/v2"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/shoal/shoal"
)

// errand is what a networked rank is told to do. It answers with the seconds that it took.
type errand struct {
	Name      string
	Algorithm shoal.Algorithm
	Bytes     int
}

var networked = defineRole("networked", func() error {
	comm, err := shoal.Init(background)
	if err != nil {
		return err
	}
	m, err := newMember(comm, onHost, 0, defaultMemory)
	var data shoal.Buffer
	for err == nil {
		e, ok := listen[errand]()
		if !ok {
			break
		}
		if data.Len() != e.Bytes/4 {
			data = shoal.Slice(make([]float32, e.Bytes/4))
		}
		err = m.Barrier(background)
		start := time.Now()
		switch e.Name {
		case "everything":
			err = cmp.Or(err, playEverything(m))
		case "sum wildly":
			err = cmp.Or(err, sumWildly(m))
		case "sum":
			err = cmp.Or(err, m.AllReduce(background, data, data, shoal.Sum, shoal.WithAlgorithm(e.Algorithm)), m.Barrier(background))
		case "take turns":
			delay, failure := takeTurns(m)
			start, err = time.Now().Add(-delay), cmp.Or(err, failure)
		}
		if err == nil {
			say(time.Since(start).Seconds())
		}
	}
	return errors.Join(err, comm.Close())
})

// takeTurns passes the time round, so slowly that each rank has fallen asleep when it comes. It returns
// the median delay.
func takeTurns(m *member) (time.Duration, error) {
	const rounds, turnTime = 15, 3 * time.Millisecond
	sent, delays := make([]int64, 1), []time.Duration{}
	for turn := range rounds * m.Size() {
		var err error
		switch from, to := turn%m.Size(), (turn+1)%m.Size(); m.Rank() {
		case from:
			time.Sleep(turnTime + rand.N(turnTime))
			sent[0] = time.Now().UnixNano()
			err = m.Send(background, shoal.Slice(sent), to)
		case to:
			err = m.Recv(background, shoal.Slice(sent), from)
			delays = append(delays, time.Since(time.Unix(0, sent[0])))
		}
		if err != nil {
			return 0, err
		}
	}
	slices.Sort(delays)
	return delays[rounds/2], nil
}

// fabric is machines on one switch. Machine i has 10.78.0.(i+1) and fd78::(i+1) on the interface "fabric".
type fabric []machine

func newFabric(t *testing.T, machines int) (f fabric) {
	hub := newMachine(t)
	hub.shell("ip link add ports up type bridge")
	for i := range machines {
		m := newMachine(t)
		m.shell(`ip link add fabric up type veth peer name port%d netns %d
			ip address add 10.78.0.%[1]d/24 dev fabric; ip address add fd78::%[1]d/64 dev fabric nodad`, i+1, hub.holder.pid())
		m.shell("mount -t sysfs sysfs /sys") // where UCX looks for interfaces
		hub.shell("ip link set port%d up master ports", i+1)
		f = append(f, m)
	}
	return f
}

// networkedJob is ranks that have joined.
type networkedJob []*process

// start puts rank i on machine places[i], which for rank 0 is the first.
func (f fabric) start(t *testing.T, places []int, env ...string) (job networkedJob) {
	common := []string{
		"SHOAL_COMM_ID=10.78.0.1:4000", "SHOAL_SOCKET_IFNAME==fabric", "SHOAL_SECRET=sesame", "SHOAL_SHM_DISABLE=0", "UCX_NET_DEVICES=fabric",
	}
	for rank, place := range jobEnvironments(len(places)) {
		job = append(job, networked.start(t, f[places[rank]].enter(), slices.Concat(place, common, env)...))
	}
	job.do(errand{})
	return job
}

// sent returns the bytes that each machine has put on the fabric.
func (f fabric) sent(t *testing.T) (bytes []int) {
	for _, m := range f {
		count, err := strconv.Atoi(strings.TrimSpace(m.shell(`awk '$1 == "fabric:" { print $10 }' /proc/net/dev`)))
		must(t, err)
		bytes = append(bytes, count)
	}
	return bytes
}

func (job networkedJob) do(e errand) (seconds float64) {
	for _, p := range job {
		p.tell(e)
	}
	for _, p := range job {
		seconds = max(seconds, hear[float64](p))
	}
	return seconds
}

func (job networkedJob) finish() {
	for _, p := range job {
		p.finish()
	}
}

// unevenly puts 3, 1 and 2 ranks on three machines, and not in order.
var unevenly = []int{0, 1, 2, 0, 2, 0}

func TestNetworkOfUnevenMachines(t *testing.T) {
	eachNet(t, func(t *testing.T) {
		f := newFabric(t, 3)
		job := f.start(t, unevenly)
		job.do(errand{Name: "everything"})

		// Every byte must leave all hosts but one as a sum, and reach all but one as a result.
		const bytes = 12 << 20
		least := 2 * (len(f) - 1) * bytes
		for _, a := range []shoal.Algorithm{0, shoal.Ring, shoal.Tree} {
			before := sum(f.sent(t))
			job.do(errand{"sum", a, bytes})
			ratio := float64(sum(f.sent(t))-before) / float64(least)
			if t.Logf("%v sent %.4f times the least", a, ratio); ratio < 1 || ratio > 1.06 { // full packets have 4.6% of headers
				t.Fail()
			}
		}
		job.finish()

		job = f.start(t, unevenly, "SHOAL_DETERMINISTIC=1")
		job.do(errand{Name: "sum wildly"})
		job.finish()
	})
}

func TestNetworkOverIPv6(t *testing.T) {
	f := newFabric(t, 2)
	for _, m := range f {
		m.shell("ip -4 address flush dev fabric")
	}
	job := f.start(t, []int{0, 1, 1}, "SHOAL_COMM_ID=[fd78::1]:4000")
	job.do(errand{Name: "everything"})
	job.finish()
}

// A sleeper that missed its news would look again after 10 ms, and so be 5 ms late on average.
func TestNetworkAndNeighboursBothWakeASleeper(t *testing.T) {
	eachNet(t, func(t *testing.T) {
		var job networkedJob
		for rank, place := range jobEnvironments(4) {
			job = append(job, networked.start(t, nil, append(place, "SHOAL_SHM_DISABLE=0", fmt.Sprint("NCCL_HOSTID=", rank/2), "GOMAXPROCS=1")...))
		}
		wantSoon(t, 0.002, func() float64 { return job.do(errand{Name: "take turns"}) })
		job.finish()
	})
}

// wantSoon gives a busy machine several tries.
func wantSoon(t *testing.T, limit float64, seconds func() float64) {
	for range 8 {
		took := seconds()
		if t.Logf("took %.5f s of the %.3f allowed", took, limit); took <= limit {
			return
		}
	}
	t.Fail()
}

func TestNetworkFillsAGigabitLink(t *testing.T) {
	if _, err := exec.LookPath("tc"); err != nil || raceDetector {
		t.Skip("needs tc, and full speed")
	}
	for _, places := range [][]int{{0, 1}, {0, 0, 1, 1}} {
		f := newFabric(t, 2)
		for _, m := range f {
			m.shell("tc qdisc add dev fabric root tbf rate 1gbit burst 256kb latency 20ms")
		}
		// Between two hosts, each sends the buffer's length.
		const bytes, bytesPerSecond = 64 << 20, 1e9 / 8
		job := f.start(t, places)
		wantSoon(t, bytes/bytesPerSecond/0.9, func() float64 { return job.do(errand{Name: "sum", Bytes: bytes}) })
		job.finish()
	}
}

func TestNetworkResetBetweenLiveRanksFailsBoth(t *testing.T) {
	if _, err := exec.LookPath("nft"); err != nil {
		t.Skip("needs nft")
	}
	f := newFabric(t, 2)
	job := f.start(t, []int{0, 1})
	// Only frames of data are so long, so the ranks still reach each other.
	f[1].shell(`nft 'add table inet wall; add chain inet wall in { type filter hook input priority 0; };
		add rule inet wall in meta l4proto tcp meta length > 8000 reject with tcp reset'`)
	for _, p := range job {
		p.tell(errand{Name: "sum", Bytes: 1 << 20})
	}
	for rank, p := range job {
		select {
		case <-p.ended:
		case <-time.After(10 * time.Second):
			t.Fatalf("rank %d hangs", rank)
		}
		if said := p.stderr.String(); !strings.Contains(said, "broke although that rank has not left") {
			t.Errorf("rank %d said %q", rank, said)
		}
	}
}
