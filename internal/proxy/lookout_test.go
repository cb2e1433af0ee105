package proxy

import (
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/shoal/shoal/internal/config"
)

func TestTheLookoutSlowsOnlyForManyThatRestLong(t *testing.T) {
	// The bubble's clock is exact.
	synctest.Test(t, func(t *testing.T) {
		var l lookout
		var looks atomic.Int64
		inASecond := func() int64 {
			before := looks.Load()
			time.Sleep(time.Second)
			return looks.Load() - before
		}
		removes := []func(){l.add(func() { looks.Add(1) })}
		if time.Sleep(time.Minute); inASecond() < 490 {
			t.Error("a single proxy's replay has to wait")
		}
		for range 299 {
			removes = append(removes, l.add(func() {}))
		}
		if time.Sleep(time.Minute); inASecond() > 3 {
			t.Error("300 proxies are looked at often")
		}
		if removes[299](); inASecond() < 150 {
			t.Error("one proxy's work does not quicken the looks at the others")
		}
		for _, remove := range removes[:299] {
			remove()
		}
	})
}

func TestARestingProxyFindsAKernelThatNobodyAnnounced(t *testing.T) {
	r := newRig(config.TCP)
	r.connect(t)
	r.start(t)
	for range 2 {
		for deadline, resting := time.Now().Add(30*time.Second), 0; resting < 2; time.Sleep(10 * time.Millisecond) {
			quickLooks.mu.Lock()
			resting = quickLooks.looks.Len()
			if quickLooks.mu.Unlock(); time.Now().After(deadline) {
				t.Fatal("the proxies do not rest")
			}
		}
		r.exchange(t, 64)
	}
}
