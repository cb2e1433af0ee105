package bootstrap

import (
	"fmt"
	"syscall"
	"testing"
	"time"
)

func TestEveryDeathIsHeardOnce(t *testing.T) {
	for transport, hosts := range map[string]int{"SHOAL_SHM_DISABLE=0": 1, "SHOAL_SHM_DISABLE=1": 14} {
		t.Run(transport, func(t *testing.T) {
			job := startJob(t, 14, transport)
			job.expect(fmt.Sprintf("joined %d hosts", hosts))

			job[0].tell("close")
			rest := job.without(0)
			rest.expectPromptly("0 closed")

			job[1].signal(syscall.SIGKILL)
			rest = rest.without(1)
			rest.expectPromptly("1 died")

			// All that rank 7 is linked to die with it, and they have children.
			victims := []int{3, 4, 5, 6, 7, 8, 9, 10, 11}
			var lines []string
			for _, rank := range victims {
				job[rank].tell("fork")
				receive(t, job[rank].lines)
				job[rank].signal(syscall.SIGSTOP)
				lines = append(lines, fmt.Sprint(rank, " died"))
			}
			for _, rank := range victims {
				job[rank].signal(syscall.SIGKILL)
			}
			rest = rest.without(victims...)
			rest.expectPromptly(lines...)

			job[12].tell("fork")
			receive(t, job[12].lines)
			job[12].tell("close")
			rest = rest.without(12)
			rest.expectPromptly("12 closed")
			rest.expectNothing(300 * time.Millisecond)
		})
	}
}

func TestFrozenRankIsGivenUpAndBlamesNobody(t *testing.T) {
	t.Parallel()
	job := startJob(t, 4, "SHOAL_PEER_TIMEOUT=1s")
	job.expect("joined 1 hosts")
	job[2].signal(syscall.SIGSTOP)
	start := time.Now()
	job.without(2).expect("2 silent")
	if took := time.Since(start); took < 900*time.Millisecond {
		t.Errorf("gave up after only %v", took)
	}
	job[2].signal(syscall.SIGCONT)
	job[2:3].expect("2 silent")
	job.expectNothing(1200 * time.Millisecond)
}

func TestSuspendingTheWholeJobIsNoDeparture(t *testing.T) {
	t.Parallel()
	job := startJob(t, 3, "SHOAL_PEER_TIMEOUT=1s")
	job.expect("joined 1 hosts")
	for _, p := range job {
		p.signal(syscall.SIGSTOP)
	}
	time.Sleep(1500 * time.Millisecond)
	for _, p := range job {
		p.signal(syscall.SIGCONT)
		time.Sleep(50 * time.Millisecond)
	}
	job.expectNothing(1100 * time.Millisecond)
}

func TestCloseNeedsNoPeerAndItsGoodbyeKeeps(t *testing.T) {
	t.Parallel()
	job := startJob(t, 8, "SHOAL_PEER_TIMEOUT=0")
	job.expect("joined 1 hosts")
	job[0].signal(syscall.SIGSTOP)
	job[1:].tell("close")
	var lines []string
	for _, p := range job[1:] {
		check(t, p.cmd.Wait())
		lines = append(lines, fmt.Sprint(p.rank, " closed"))
	}
	job[0].signal(syscall.SIGCONT)
	job[:1].expect(lines...)
}
