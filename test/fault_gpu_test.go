package test

import "testing"

// Ranks that share a GPU without MPS take turns on it. With MPS, killing one could fault the others.

func TestGPUFaultKill(t *testing.T) { inGPUProcesses.open(t, 3).checkKill(1) }

func TestGPUFaultFreeze(t *testing.T) { inGPUProcesses.open(t, 3, peerTimeoutSetting).checkFreeze(1) }

// The cases share their processes, which take seconds to start.
func TestGPUFaultBetweenProcesses(t *testing.T) {
	c := inGPUProcesses.open(t, 3)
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
		run(m.name, func(c *cast) { c.checkMismatch(index) })
	}
	run("replayed graph", (*cast).checkMismatchedReplay)
	run("missing rank", func(c *cast) { c.checkMissing(cue{Act: sumOnce, Count: 4096, Deadline: deadline}, deadline) })
	run("abort", (*cast).checkAbort)
	run("cost of waiting", (*cast).checkWaitingIsCheap)
}
