package test

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/shoal/shoal"
	"github.com/shoal/shoal/internal/status"
)

// logTo returns a setting that sends every rank's log to a folder, and a function that waits for words in it.
func logTo(t *testing.T) (setting string, await func(limit time.Duration, words ...string)) {
	folder := t.TempDir()
	return "SHOAL_DEBUG_FILE=" + filepath.Join(folder, "%p.log"), func(limit time.Duration, words ...string) {
		t.Helper()
		for start := time.Now(); ; time.Sleep(20 * time.Millisecond) {
			var log string
			files, _ := filepath.Glob(filepath.Join(folder, "*.log"))
			for _, file := range files {
				text, _ := os.ReadFile(file)
				log += string(text)
			}
			for len(words) > 0 && strings.Contains(log, words[0]) {
				words = words[1:]
			}
			if len(words) == 0 {
				return
			}
			if time.Since(start) > limit {
				t.Fatalf("the log does not say %q:\n%s", words[0], log)
			}
		}
	}
}

func (c *cast) name(rank int) string {
	host, _ := os.Hostname()
	return fmt.Sprintf("rank %d (%s, pid %d)", rank, host, c.pid(rank))
}

func TestALateRankIsNamedAndFailsNothing(t *testing.T) {
	t.Parallel()
	inVenues(t, func(t *testing.T, v venue) {
		t.Parallel()
		for _, q := range []cue{{Act: sumOnce, Count: 4096}, {Act: pairUp}} {
			setting, await := logTo(t)
			c := v.open(t, 3, setting, "SHOAL_WARN_AFTER=400ms")
			wait := c.start(q, 0, 1)
			await(processPatience, c.name(2)+" has not made the call", "goes on waiting")
			found, err := status.Find(background, c.pid(0))
			must(t, err)
			if text := found.Summarize().String(); !strings.Contains(text, "Late: "+c.name(2)) {
				t.Errorf("the status is:\n%s", text)
			}
			c.succeed(q, 2)
			c.wantSuccess(wait())
		}
	}, overSharedMemory, overTCP)
}

// These wait out the real limits, side by side.
func TestSilenceAtDefaultSettings(t *testing.T) {
	if testing.Short() {
		t.Skip("takes 75 s")
	}
	const held, warning, silence = 75 * time.Second, time.Minute, time.Minute
	t.Parallel()
	noLimit := "SHOAL_TIMEOUT=30m"
	type job struct {
		*cast
		await func(time.Duration, ...string)
		wait  func() map[int]ending
	}
	var jobs []job
	stop := func(c *cast, await func(time.Duration, ...string)) {
		c.succeed(cue{Act: sumOnce, Count: 8})
		c.processes[1].signal(syscall.SIGSTOP)
		jobs = append(jobs, job{c, await, c.start(cue{Act: sumOnce, Count: 1 << 20})})
	}
	setting, await := logTo(t)
	stop(overSharedMemory.open(t, 3, setting, noLimit), await)

	var cutOff *cast
	var waitForCut func() map[int]ending
	if canPartition() {
		near, far := newMachinePair(t)
		setting, await = logTo(t)
		stop(openOn([]machine{near, far, near}, append(pairSettings, setting, noLimit)...), await)
		near, far = newMachinePair(t)
		cutOff = openOn([]machine{near, far, near}, append(pairSettings, noLimit)...)
		cutOff.succeed(cue{Act: sumOnce, Count: 8})
		far.cutOff()
		waitForCut = cutOff.start(cue{Act: sumOnce, Count: 8}, 0, 2)
	} else {
		t.Log("without nft, only ranks of one host are tried")
	}

	start := time.Now()
	for _, j := range jobs {
		j.await(warning+10*time.Second, j.name(1)+" does not answer: it is stopped")
	}
	if cutOff != nil {
		endings := cutOff.within(silence/8+5*time.Second, waitForCut)
		cutOff.wantBlame(endings, shoal.ErrRankLost, 1)
		cutOff.wantWords(endings, "down or cut off")
	}
	time.Sleep(held - time.Since(start))
	for _, j := range jobs {
		j.processes[1].signal(syscall.SIGCONT)
		j.wantSuccess(j.wait())
	}
}
