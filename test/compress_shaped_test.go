package test

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"os"
	"os/exec"
	"strconv"
	"testing"
	"time"

	"github.com/shoal/shoal"
)

// shapedOrder asks for an all-reduce. The answer is its seconds, and how it was compressed.
type shapedOrder struct {
	Compression shoal.Compression
	Bytes       int
}

type shapedAnswer struct {
	Seconds     float64
	Compression shoal.Compression
}

var shaped = defineRole("shaped", func() error {
	comm, err := shoal.Init(background, shoal.DefaultCompression(shoal.CompressAuto))
	if err != nil {
		return err
	}
	var data []float32
	for order, ok := listen[shapedOrder](); ok && err == nil; order, ok = listen[shapedOrder]() {
		if len(data) != order.Bytes/4 {
			data = make([]float32, order.Bytes/4)
			for i := range data {
				data[i] = float32(i%1001 - 500)
			}
		}
		var choice shoal.Choice
		err = comm.Barrier(background)
		b, start := shoal.Slice(data), time.Now()
		err = cmp.Or(err, comm.AllReduce(background, b, b, shoal.Avg, shoal.WithCompression(order.Compression), shoal.Explain(&choice)))
		say(shapedAnswer{time.Since(start).Seconds(), choice.Compression})
	}
	return errors.Join(err, comm.Close())
})

// startShaped puts ranks on machines whose links carry 1 Gbit/s, and returns a function that times an all-reduce.
func startShaped(t *testing.T, machines, ranksEach int) (fabric, func(shapedOrder) shapedAnswer) {
	if _, err := exec.LookPath("tc"); err != nil || raceDetector || testing.Short() {
		t.Skip("needs tc, and full speed")
	}
	f := newFabric(t, machines)
	for _, m := range f {
		m.shell("tc qdisc add dev fabric root tbf rate 1gbit burst 256kb latency 20ms")
	}
	var job networkedJob
	for rank, place := range jobEnvironments(machines * ranksEach) {
		place = append(place, "SHOAL_COMM_ID=10.78.0.1:4000", "SHOAL_SOCKET_IFNAME==fabric", "SHOAL_SECRET=sesame", "SHOAL_SHM_DISABLE=0")
		job = append(job, shaped.start(t, f[rank/ranksEach].enter(), place...))
	}
	t.Cleanup(job.finish)
	return f, func(order shapedOrder) (slowest shapedAnswer) {
		for _, p := range job {
			p.tell(order)
		}
		for _, p := range job {
			answer := hear[shapedAnswer](p)
			slowest = shapedAnswer{max(slowest.Seconds, answer.Seconds), answer.Compression}
		}
		return slowest
	}
}

// The bytes on the links are always checked. Times are for a quiet machine: SHOAL_TEST_SHAPED_ROUNDS asks for them.
func TestCompressionOnGigabitLinks(t *testing.T) {
	rounds, _ := strconv.Atoi(os.Getenv("SHOAL_TEST_SHAPED_ROUNDS"))
	bytes := 16 << 20
	if rounds > 0 {
		bytes = 64 << 20
	}
	for _, machines := range []int{2, 4} {
		t.Run(fmt.Sprint(machines), func(t *testing.T) {
			f, allReduce := startShaped(t, machines, 1)
			allReduce(shapedOrder{shoal.CompressFP8, bytes})
			var seconds, sent [shoal.CompressAuto + 1]float64
			for c := shoal.CompressOff; c <= shoal.CompressAuto; c++ {
				seconds[c], sent[c] = math.Inf(1), -float64(sum(f.sent(t)))
				for range max(1, rounds) {
					seconds[c] = min(seconds[c], allReduce(shapedOrder{c, bytes}).Seconds)
				}
				sent[c] += float64(sum(f.sent(t)))
				faster, fewer := seconds[shoal.CompressOff]/seconds[c], sent[shoal.CompressOff]/sent[c]
				t.Logf("%v: %.1f ms, %.2f times as fast, with %.2f times fewer bytes", c, 1000*seconds[c], faster, fewer)
				timed := rounds > 0 && c != shoal.CompressOff
				if timed && faster < 3.3 || (c == shoal.CompressFP8 || c == shoal.CompressInt8) && fewer < 3.3 {
					t.Fail()
				}
			}
		})
	}
}

// With four ranks on each of two hosts, only the stage between hosts gains.
func TestAutoCompressesBetweenHostsOfManyRanks(t *testing.T) {
	_, allReduce := startShaped(t, 2, 4)
	if got := allReduce(shapedOrder{shoal.CompressAuto, 1 << 20}).Compression; got != shoal.CompressFP8 {
		t.Errorf("got %v", got)
	}
}
