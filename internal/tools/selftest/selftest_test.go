package selftest

import (
	"bytes"
	"fmt"
	"strings"
	"testing"

	"github.com/shoal/shoal/internal/device/devicetest"
	"github.com/shoal/shoal/internal/device/emulator"
	"github.com/shoal/shoal/internal/tools/doctor"
	"github.com/shoal/shoal/internal/topo"
	"github.com/shoal/shoal/internal/topo/topotest"
)

func emulatedReport(t *testing.T, options emulator.Options, machine *topo.Machine) *Report {
	options.Defines = []string{"SHOAL_EAGER_SPINS=64"}
	emulated, err := emulator.New(options)
	if err != nil {
		t.Fatal(err)
	}
	restore := devicetest.UseDriver(emulated)
	t.Cleanup(func() {
		restore()
		_ = emulated.Close()
	})
	r, err := NewReport(&doctor.Report{}, machine)
	if err != nil {
		t.Fatal(err)
	}
	return r
}

func TestHealthyGPUsPass(t *testing.T) {
	for devices := 1; devices <= 2; devices++ {
		r := emulatedReport(t, emulator.Options{Devices: devices}, &topo.Machine{})
		s := r.Plan(LeastBytes)[0]
		r.Record(s, RunHere(t.Context(), s))
		r.JudgeSpeed()
		ran := map[string]bool{}
		for _, m := range r.Sessions[0].Measurements {
			if m.Collective == "allreduce" && m.Microseconds > 0 {
				ran[m.Algorithm+"/"+m.Protocol] = true
			}
		}
		if r.Findings != nil || len(ran) != 15 || s.GPUs[1] != devices-1 {
			t.Errorf("ran %v, and got\n%v", ran, r)
		}
	}
}

func TestAPlantedFaultIsFound(t *testing.T) {
	if testing.Short() {
		t.Skip("compiles the kernels again")
	}
	r := emulatedReport(t, emulator.Options{Devices: 2, RewriteOnly: "SHOAL_MATH=Float32Sum", Rewrite: func(_ string, source []byte) []byte {
		return bytes.Replace(source, []byte("sum[i] += as_float(word);"), []byte("sum[i] += i == 3 ? 0.0f : as_float(word);"), 1)
	}}, &topo.Machine{})
	s := r.Plan(LeastBytes)[0]
	r.Record(s, RunHere(t.Context(), s))
	if text := r.String(); r.Problems() != 1 || !strings.Contains(text, "GPUs [0 1] over the peer path gave wrong elements") || !strings.Contains(text, "WRONG") {
		t.Errorf("got\n%v", r)
	}
}

func TestASlowPairAndABrokenProtocolAreNamed(t *testing.T) {
	machine, err := topo.ParseXML(topotest.MI300X(4, 1), "made up")
	if err != nil {
		t.Fatal(err)
	}
	r := &Report{Report: &doctor.Report{}, machine: machine}
	for _, g := range machine.GPUs {
		r.GPUs = append(r.GPUs, GPU{Name: "MI300X", BusID: g.BusID})
	}
	for _, s := range r.Plan(DefaultBytes) {
		m := Measurement{Role: bandwidthRole, BusGBps: 45, Bytes: s.Bytes, Microseconds: 800, Protocol: "ll128"}
		switch s.String() {
		case "GPUs [1 3] over the ipc path":
			m.BusGBps = 20
		case "GPUs [0 2] over the peer path":
			m.Wrong = 1
		}
		r.Record(s, Outcome{Measurements: []Measurement{m}})
	}
	r.JudgeSpeed()
	for _, want := range []string{"GPUs [1 3] over the ipc path reach 20.0 GB/s", "NCCL_PROTO=^LL128", "4 MI300X should reach", "xgmi"} {
		if len(r.Findings) != 2 || !strings.Contains(r.String(), want) {
			t.Fatalf("want %q, got\n%v", want, r)
		}
	}
}

func TestAPairWithoutPeerMemoryIsNamed(t *testing.T) {
	linked, err := topo.ParseXML(topotest.MI300X(2, 1), "made up")
	if err != nil {
		t.Fatal(err)
	}
	for machine, problems := range map[*topo.Machine]int{linked: 1, {}: 0} {
		r := &Report{Report: &doctor.Report{}, machine: machine, GPUs: []GPU{{BusID: linked.GPUs[0].BusID}, {BusID: linked.GPUs[1].BusID}}}
		for _, s := range r.Plan(DefaultBytes) {
			m := Measurement{Role: bandwidthRole, BusGBps: 45, Transports: "fabric"}
			if s.Path != PeerAccess {
				m.BusGBps, m.Transports = 5, "shared-host"
			}
			r.Record(s, Outcome{Measurements: []Measurement{m}})
		}
		r.JudgeSpeed()
		if len(r.Findings) != 1 || r.Problems() != problems || !strings.Contains(r.String(), "over the ipc path could not") {
			t.Errorf("got\n%v", r)
		}
	}
}

func TestPlanCoversEveryLink(t *testing.T) {
	for partitions, want := range map[int]int{1: 28, 2: 120, 8: 28 + 8*7} {
		var busIDs []string
		for i := range 8 * partitions {
			busIDs = append(busIDs, fmt.Sprintf("0000:%02x:00.%d", i/partitions, i%partitions))
		}
		if sessions := Plan(busIDs, DefaultBytes); len(sessions) != 2*want+4 {
			t.Errorf("%d partitions: got %d sessions, want %d pairs on two paths, and all GPUs on four", partitions, len(sessions), want)
		}
	}
}
