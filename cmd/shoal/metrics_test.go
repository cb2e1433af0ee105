package main

import (
	"bufio"
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/shoal/shoal"
)

const awkwardName = "tp \"x\"} 1\nshoal_forged{a=\"\\"

// startUntil starts a command that lasts as long as the test, and returns the first match of a pattern in its output.
func startUntil(t *testing.T, cmd *exec.Cmd, pattern string) string {
	t.Helper()
	output, err := cmd.StdoutPipe()
	if cmd.Stderr = cmd.Stdout; cmp.Or(err, cmd.Start()) != nil {
		t.Fatalf("cannot start %v", cmd)
	}
	t.Cleanup(func() {
		_ = cmd.Process.Kill()
		_ = cmd.Wait()
	})
	wanted, seen := regexp.MustCompile(pattern), ""
	for lines := bufio.NewScanner(output); lines.Scan(); seen += lines.Text() + "\n" {
		if match := wanted.FindStringSubmatch(lines.Text()); match != nil {
			go func() { _, _ = io.Copy(io.Discard, output) }()
			return match[1]
		}
	}
	t.Fatalf("%v says no %s: %s", cmd, pattern, seen)
	return ""
}

// startStuckJob makes ten all-reduces of 12 bytes on two ranks, and then leaves rank 0 waiting for rank 1.
func startStuckJob(t *testing.T) []*shoal.Comm {
	comms, err := shoal.Local(t.Context(), 2, shoal.Named(awkwardName))
	if err != nil {
		t.Fatal(err)
	}
	var ranks sync.WaitGroup
	for _, comm := range comms {
		t.Cleanup(func() { _ = comm.Close() })
		ranks.Go(func() {
			buffer := shoal.Slice(make([]int32, 3))
			for range 10 {
				if err := comm.AllReduce(t.Context(), buffer, buffer, shoal.Sum); err != nil {
					t.Error(err)
				}
			}
		})
	}
	ranks.Wait()
	if err := comms[0].Barrier(t.Context(), shoal.Async(new(shoal.Handle))); err != nil {
		t.Fatal(err)
	}
	return comms
}

func serveMetrics(t *testing.T) (address string) {
	return startUntil(t, shoalCommand(t, "metrics", "--listen", "127.0.0.1:0", fmt.Sprint(os.Getpid())), `http://(.*)/metrics`)
}

// awaitPage fetches a page until it is as wanted.
func awaitPage(t *testing.T, address string, wanted func(page []byte) bool) {
	t.Helper()
	var page []byte
	for start := time.Now(); time.Since(start) < 50*time.Second; time.Sleep(100 * time.Millisecond) {
		request, err := http.NewRequestWithContext(t.Context(), http.MethodGet, "http://"+address, nil)
		if err != nil {
			t.Fatal(err)
		}
		if response, err := http.DefaultClient.Do(request); err == nil {
			page, _ = io.ReadAll(response.Body)
			if _ = response.Body.Close(); wanted(page) {
				return
			}
		}
	}
	t.Fatalf("%s has %s", address, page)
}

func TestMetrics(t *testing.T) {
	comms, address := startStuckJob(t), serveMetrics(t)
	want := func(pattern string) { awaitPage(t, address+"/metrics", regexp.MustCompile("(?m)^"+pattern+"$").Match) }
	want(`shoal_calls_total{collective="allreduce",communicator="\w+",group="tp \\"x\\"} 1\\nshoal_forged{a=\\"\\\\",rank="1"} 10`)
	want(`shoal_host_sent_bytes_total{.*rank="1",transport="shared memory"} 120`)
	want(`shoal_culprit{.*rank="1",state="held_up"} 1`)
	comms[1].Abort()
	want(`shoal_failed{.*kind="aborted",rank="0"} 1`)
	want(`shoal_failures_total{kind="aborted",pid="\d+"} [1-9]\d*`)

	if listen := newMetricsCommand().Flag("listen").DefValue; !strings.HasPrefix(listen, "127.0.0.1:") {
		t.Errorf("the default is %s", listen)
	}
	wantAdvice(t, map[string]string{"metrics rank0": "not a pid", "metrics --listen " + address: "a free host:port"})
}

func TestPrometheusScrapesARunningJob(t *testing.T) {
	program, err := exec.LookPath(cmp.Or(os.Getenv("SHOAL_TEST_PROMETHEUS"), "prometheus"))
	if err != nil || testing.Short() {
		t.Skip("needs a long run, and prometheus on PATH or in SHOAL_TEST_PROMETHEUS")
	}
	startStuckJob(t)
	folder := t.TempDir()
	settings := fmt.Sprintf(`{scrape_configs: [{job_name: shoal, scrape_interval: 1s, static_configs: [{targets: [%q]}]}]}`, serveMetrics(t))
	if err := os.WriteFile(filepath.Join(folder, "prometheus.yml"), []byte(settings), 0o600); err != nil {
		t.Fatal(err)
	}
	address := freeAddress(t)
	prometheus := exec.CommandContext(t.Context(), program, "--web.listen-address="+address)
	prometheus.Dir = folder
	startUntil(t, prometheus, "(ready to receive)")

	for query, want := range map[string]struct{ group, value string }{
		`shoal_calls_total{collective="allreduce", rank="1"}`:               {awkwardName, "10"},
		`sum by (group) (shoal_bytes_total{collective="allreduce"})`:        {awkwardName, "240"},
		`shoal_wait_seconds_total{collective="barrier", rank="0"} > bool 0`: {awkwardName, "1"},
		`shoal_culprit{state="held_up", rank="1"}`:                          {"", "1"},
		`absent(shoal_forged) and on () shoal_silent_processes == 0`:        {"", "1"},
	} {
		awaitPage(t, address+"/api/v1/query?query="+url.QueryEscape(query), func(page []byte) bool {
			var answer struct {
				Data struct {
					Result []struct {
						Metric map[string]string
						Value  [2]any
					}
				}
			}
			err := json.Unmarshal(page, &answer)
			got := answer.Data.Result
			return err == nil && len(got) == 1 && got[0].Metric["group"] == want.group && got[0].Value[1] == want.value
		})
	}
}

// freeAddress is for a program that does not say which port it has been given.
func freeAddress(t *testing.T) string {
	listener, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	return listener.Addr().String()
}

func TestStatusWatchesAndKeepsNamesAsText(t *testing.T) {
	startStuckJob(t)
	pid := fmt.Sprint(os.Getpid())
	if rank := startUntil(t, shoalCommand(t, "status", "--watch", pid), `^Verdict: the job is held up by rank (\d+) `); rank != "1" {
		t.Errorf("got rank %s", rank)
	}
	if got := runShoal(t, "status", pid).stdout; !strings.Contains(got, fmt.Sprintf("Group %q", awkwardName)) || strings.Contains(got, awkwardName) {
		t.Errorf("got %s", got)
	}
}

func TestTheLibraryLinksNoPrometheus(t *testing.T) {
	packages, err := exec.CommandContext(t.Context(), "go", "list", "-deps", "../..", "../../frontend/core").Output()
	if err != nil {
		t.Skip("needs Go: ", err)
	}
	if !strings.Contains(string(packages), "internal/status") || strings.Contains(string(packages), "prometheus") {
		t.Errorf("the library links %s", packages)
	}
}
