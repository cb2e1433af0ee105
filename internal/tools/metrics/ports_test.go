package metrics

import (
	"os"
	"testing"
	"testing/fstest"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/shoal/shoal/internal/health"
)

func TestAPortsCountersComeFromSysfs(t *testing.T) {
	const port = "class/infiniband/mlx5_0/ports/1/"
	sysfs := t.TempDir()
	if err := os.CopyFS(sysfs, fstest.MapFS{
		port + "state":                   {Data: []byte("4: ACTIVE\n")},
		port + "counters/port_xmit_data": {Data: []byte("250\n")},
		port + "counters/link_downed":    {Data: []byte("3\n")},
		port + "counters/symbol_error":   {Data: []byte("N/A (no PMA)\n")},
	}); err != nil {
		t.Fatal(err)
	}
	registry := prometheus.NewRegistry()
	registry.MustRegister(prometheus.CollectorFunc(func(out chan<- prometheus.Metric) {
		for _, name := range []string{"mlx5_0", "absent", ""} {
			sink(out).putPort(sysfs, health.Adapter{Name: name, Port: 1})
		}
	}))
	families, err := registry.Gather()
	want := map[string]float64{"shoal_adapter_up": 1, "shoal_adapter_sent_bytes_total": 1000, "shoal_adapter_errors_total": 3}
	if err != nil || len(families) != len(want) {
		t.Fatalf("got %v: %v", families, err)
	}
	for _, f := range families {
		if m := f.GetMetric(); len(m) != 1 || m[0].GetGauge().GetValue()+m[0].GetCounter().GetValue() != want[f.GetName()] {
			t.Errorf("got %v", f)
		}
	}
}
