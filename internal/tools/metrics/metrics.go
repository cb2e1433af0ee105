// Package metrics gives Prometheus the counters and verdicts of the jobs on this host.
package metrics

import (
	"context"
	"net/http"
	"strconv"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/shoal/shoal/internal/health"
	"github.com/shoal/shoal/internal/status"
)

// searchTime leaves a scrape an answer within Prometheus's usual limit of ten seconds, whatever the ranks do.
const searchTime = 8 * time.Second

// Handler asks the processes with the given pids, or all of this user's, at every request. It reads the adapters'
// counters below sysfs.
func Handler(pids []int, sysfs string) http.Handler {
	registry := prometheus.NewRegistry()
	registry.MustRegister(collector{status.Search{PIDs: pids, Counters: true}, sysfs})
	return promhttp.HandlerFor(registry, promhttp.HandlerOpts{ErrorHandling: promhttp.ContinueOnError, MaxRequestsInFlight: 4})
}

type family struct {
	*prometheus.Desc
	kind prometheus.ValueType
}

func counter(name, help string, labels ...string) family {
	return family{prometheus.NewDesc("shoal_"+name+"_total", help, labels, nil), prometheus.CounterValue}
}

func gauge(name, help string, labels ...string) family {
	return family{prometheus.NewDesc("shoal_"+name, help, labels, nil), prometheus.GaugeValue}
}

// ofRank returns the labels of one rank of one communicator, and more. The rank is the job's.
func ofRank(more ...string) []string {
	return append([]string{"communicator", "group", "rank"}, more...)
}

var (
	calls    = counter("calls", "Calls that the rank has made.", ofRank("collective")...)
	bytes    = counter("bytes", "Bytes in one rank's part of those calls.", ofRank("collective")...)
	callTime = counter("call_seconds", "Time from the start of those calls to their end.", ofRank("collective")...)
	waitTime = counter("wait_seconds", "Time for which those calls waited for other ranks, from samples.", ofRank("collective")...)
	sent     = counter("host_sent_bytes", "Bytes that calls on host memory have sent.", ofRank("transport")...)
	size     = gauge("communicator_size", "Ranks in the communicator.", ofRank("member")...)
	stall    = gauge("stall_seconds", "Time for which the rank's oldest wait has stood still.", ofRank()...)
	failed   = gauge("failed", "1 for a communicator that has failed and is still open.", ofRank("kind")...)
	build    = gauge("build_info", "1 for the version of Shoal in the process.", "pid", "version")
	failures = counter("failures", "Communicators that have failed in the process.", "pid", "kind")

	lateCalls = gauge("late_calls", "How many of the last 64 collectives the rank held up by coming last.", ofRank()...)
	lateness  = gauge("late_seconds", "How late it was to those on average.", ofRank()...)
	culprit   = gauge("culprit", "1 for a rank that a job's trouble starts with, on any host.", "rank", "host", "pid", "state")
	silent    = gauge("silent_processes", "Processes that did not answer.")

	adapterSpeed = gauge("adapter_bytes_per_second", "Speed of the adapter that the rank uses; 0 if the network chooses.",
		ofRank("network", "adapter", "port")...)
)

type collector struct {
	search status.Search
	sysfs  string
}

// Describe describes nothing, because the series come and go with the jobs.
func (collector) Describe(chan<- *prometheus.Desc) {}

func (c collector) Collect(out chan<- prometheus.Metric) {
	ctx, cancel := context.WithTimeout(context.Background(), searchTime)
	defer cancel()
	found, err := c.search.Run(ctx)
	if err != nil && ctx.Err() == nil {
		out <- prometheus.NewInvalidMetric(silent.Desc, err)
		return
	}
	s, ports := sink(out), map[health.Adapter]bool{}
	for _, process := range found.Processes {
		s.put(build, 1, strconv.Itoa(process.PID), process.Version)
		for kind, count := range process.Failures {
			s.put(failures, float64(count), strconv.Itoa(process.PID), kind)
		}
		for _, usage := range process.Communicators {
			s.putUsage(usage)
			for _, adapter := range usage.Adapters {
				ports[health.Adapter{Name: adapter.Name, Port: adapter.Port}] = true
			}
		}
	}
	for port := range ports {
		s.putPort(c.sysfs, port)
	}
	s.putVerdicts(found.Summarize())
}

type sink chan<- prometheus.Metric

func (s sink) put(f family, value float64, labels ...string) {
	metric, err := prometheus.NewConstMetric(f.Desc, f.kind, value, labels...)
	if err != nil {
		metric = prometheus.NewInvalidMetric(f.Desc, err)
	}
	s <- metric
}

func (s sink) putUsage(u health.Usage) {
	put := func(f family, value float64, more ...string) {
		s.put(f, value, append([]string{u.Communicator, u.Group, strconv.Itoa(u.JobRank)}, more...)...)
	}
	put(size, float64(u.Size), strconv.Itoa(u.Rank))
	put(stall, u.StalledSeconds)
	if u.Failure != "" {
		put(failed, 1, u.Failure)
	}
	for collective, c := range u.Calls {
		put(calls, float64(c.Calls), collective)
		put(bytes, float64(c.Bytes), collective)
		put(callTime, c.Seconds, collective)
		put(waitTime, c.WaitedSeconds, collective)
	}
	for transport, count := range u.HostBytesSent {
		put(sent, float64(count), transport)
	}
	for _, a := range u.Adapters {
		put(adapterSpeed, a.BytesPerSecond, a.Network, a.Name, strconv.Itoa(a.Port))
	}
}

func (s sink) putVerdicts(summary status.Summary) {
	s.put(silent, float64(len(summary.Silent)))
	for _, c := range summary.Communicators {
		for _, r := range c.Ranks {
			if r.LateCalls > 0 {
				s.put(lateCalls, float64(r.LateCalls), c.Name, c.Group, strconv.Itoa(r.JobRank))
				s.put(lateness, r.Delay().Seconds(), c.Name, c.Group, strconv.Itoa(r.JobRank))
			}
		}
	}
	// Only some communicators were surveyed, so one job may appear as several.
	named := map[[4]string]bool{}
	for _, job := range summary.Jobs {
		for _, c := range job.Culprits {
			if labels := [...]string{strconv.Itoa(c.JobRank), c.Host, strconv.Itoa(c.PID), job.State}; !named[labels] {
				named[labels] = true
				s.put(culprit, 1, labels[:]...)
			}
		}
	}
}
