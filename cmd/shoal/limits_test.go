package main

import (
	"bufio"
	"fmt"
	"io"
	"strings"
	"syscall"
	"testing"
)

func TestEndlessFilesAreRefused(t *testing.T) {
	inTempDir(t, map[string]string{
		"a.csv":     "bytes,tree_ll_us,ring_ll_us\n1K,10,20\n",
		"large":     strings.Repeat("#\n", 1<<20),
		"rows.csv":  "bytes,tree_ll_us\n" + strings.Repeat("8,1\n", 50_001),
		"long.json": "{" + strings.Repeat(strings.Repeat(" ", 1000)+"{\n", 5000),
	})
	node := madeUpNode(t, 2, 1)
	wantAdvice(t, map[string]string{
		"doctor /dev/zero":                              "/dev/zero: it is a device",
		"tune --from /dev/urandom":                      "/dev/urandom: it is a device",
		"sim --file " + node + " --calibrate /dev/zero": "/dev/zero: it is a device",
		"doctor .":                   ".: it is a directory",
		"topo --file /dev/zero":      "/dev/zero: it is larger than the limit of 8 MiB",
		"tune --verify /dev/zero":    "/dev/zero: it is larger than the limit of 1 MiB",
		"tune --from a.csv -o large": "large is too large for a rule file",
		"tune --from rows.csv":       "rows.csv:50002: it has more than the limit of 50,000 timings",
		"tune --from long.json":      "long.json: it is larger than the limit of 4 MiB",
	})
	t.Setenv("NCCL_CONF_FILE", "/dev/zero")
	if got := runShoal(t, "doctor", "--file", node); !strings.Contains(got.stdout, "/dev/zero: it is larger than the limit of 256 KiB") {
		t.Errorf("got %+v", got)
	}
}

const mostKiB = 200e6 / 1024

func TestEmptyResultsTakeLittleMemory(t *testing.T) {
	inTempDir(t, map[string]string{"empty.json": `{"results":[` + strings.Repeat("{},", 1_390_000) + "{}]}"})
	cmd := shoalCommand(t, "tune", "--from", "empty.json")
	if printed, err := cmd.CombinedOutput(); !strings.Contains(string(printed), "empty.json: no timings found") {
		t.Fatalf("got %v and %.500s", err, printed)
	}
	if peak := cmd.ProcessState.SysUsage().(*syscall.Rusage).Maxrss; float64(peak) > mostKiB {
		t.Errorf("it took %d KiB", peak)
	}
}

func TestLongLogsTakeLittleMemory(t *testing.T) {
	const (
		from = "node:1:1 [0] NCCL INFO "
		seat = from + "comm 0x1 rank 0 nranks 1 commId 0xa - Init "
	)
	padding := strings.Repeat("x", 8000)
	for name, c := range map[string]struct {
		text    string // with # for a serial number
		repeats int
		want    string
	}{
		"long messages": {from + "# " + padding + "\n", 32_000, "32000 log messages from 1 host"},
		"many messages": {
			seat + "START\n" + from + "Channel 00 : 0[0] -> 1[0] [send] via NET/IB/0\n" + seat + "COMPLETE\n", 120_000, "120000 of 120000 channels",
		},
		"unfinished inits": {"node#:1:1 [0] NCCL INFO rank 0 nranks 2 commId 0x# - Init START\n", 1e6, "more than the limit of 100,000"},
		"timings":          {"8 2 float sum -1 9.50 0.00 0.00 0 9.25 0.00 0.00 0\n", 1e6, "/dev/stdin:50001: it has more than the limit"},
		"one line":         {padding, 1e6, "/dev/stdin:1: this line is longer than the limit of 4 MiB"},
	} {
		log, writer := io.Pipe()
		go func() {
			buffered := bufio.NewWriter(writer)
			for i := range c.repeats {
				if _, err := buffered.WriteString(strings.ReplaceAll(c.text, "#", fmt.Sprint(i))); err != nil {
					break
				}
			}
			writer.CloseWithError(buffered.Flush())
		}()
		cmd := shoalCommand(t, "doctor", "/dev/stdin")
		cmd.Stdin = log
		printed, err := cmd.CombinedOutput()
		_ = log.Close()
		if !strings.Contains(string(printed), c.want) {
			t.Fatalf("%s: got %v and %.500s, want %q", name, err, printed, c.want)
		}
		if peak := cmd.ProcessState.SysUsage().(*syscall.Rusage).Maxrss; float64(peak) > mostKiB {
			t.Errorf("%s took %d KiB", name, peak)
		}
	}
}
