package test

import "testing"

// Ranks that share a GPU without MPS take turns on it. With MPS, killing one could fault the others.

func TestGPUFaultKill(t *testing.T) { inGPUProcesses.open(t, 3).checkKill(1) }

func TestGPUFaultKillInAKernel(t *testing.T) {
	inGPUProcesses.open(t, 3, "SHOAL_STREAM_WAITS=0").checkKill(1)
}

func TestGPUFaultFreeze(t *testing.T) { inGPUProcesses.open(t, 3, peerTimeoutSetting).checkFreeze(1) }

func TestGPUFaultBetweenProcesses(t *testing.T) {
	t.Run("waiting on streams", func(t *testing.T) { checkFaultsBetweenProcesses(t, "1") })
	t.Run("waiting in kernels", func(t *testing.T) { checkFaultsBetweenProcesses(t, "0") })
}

// The cases share their processes, which take seconds to start.
func checkFaultsBetweenProcesses(t *testing.T, streamWaits string) {
	c := inGPUProcesses.open(t, 3, "SHOAL_STREAM_WAITS="+streamWaits)
	run := func(name string, check func(c *cast)) {
		if t.Failed() {
			return
		}
		t.Run(name, func(t *testing.T) {
			own := &cast{t: t, processes: c.processes}
			own.succeed(cue{Act: renew})
			check(own)
		})
	}
	for index, m := range mismatches {
		if m.name != "protocol" || streamWaits == "0" { // which has only one
			run(m.name, func(c *cast) { c.checkMismatch(index) })
		}
	}
	run("replayed graph", (*cast).checkMismatchedReplay)
	run("missing rank", func(c *cast) { c.checkMissing(cue{Act: sumOnce, Count: 4096, Deadline: deadline}, deadline) })
	run("abort", (*cast).checkAbort)
	run("cost of waiting", (*cast).checkWaitingIsCheap)
}
