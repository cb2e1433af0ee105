package test

import (
	"errors"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/shoal/shoal"
	"github.com/shoal/shoal/internal/device/devicetest"
	"github.com/shoal/shoal/internal/device/emulator"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/topo"
	"github.com/shoal/shoal/internal/topo/topotest"
)

func writeTopology(t *testing.T, text string) string {
	path := filepath.Join(t.TempDir(), "topology.xml")
	must(t, os.WriteFile(path, []byte(text), 0o644))
	return path
}

func emulateGPUs(busIDs ...string) (*emulator.Emulator, error) {
	options := emulatorOptions()
	options.Devices, options.BusIDs, options.Processors = len(busIDs), busIDs, 4
	return emulator.New(options)
}

// newWorldOn puts rank i on an emulated copy of the file's GPU gpus[i].
func newWorldOn(t *testing.T, file string, gpus ...int) (*world, *topo.Machine) {
	t.Setenv("NCCL_TOPO_FILE", file)
	machine, err := topo.ReadFile(file)
	must(t, err)
	var busIDs []string
	for _, g := range machine.GPUs {
		busIDs = append(busIDs, g.BusID)
	}
	emulated, err := emulateGPUs(busIDs...)
	must(t, err)
	t.Cleanup(func() { must(t, emulated.Close()) })
	t.Cleanup(devicetest.UseDriver(emulated))
	return newWorldOnGPUs(t, defaultMemory, gpus...), machine
}

func (w *world) runEveryPlan(t *testing.T) {
	rng := rand.New(rand.NewPCG(scheduleSeed, 1))
	for _, algorithm := range algorithms {
		for _, c := range collectives[:5] {
			if plan.Applies(c, plan.Algorithm(algorithm)) {
				tr := trial{Collective: c, Algorithm: algorithm, Protocol: protocols[rng.IntN(len(protocols))], Type: shoal.Float32}
				w.run(t, complete(rng, tr, len(w.ranks), 256<<10))
			}
		}
	}
}

func TestPartitionsAddUpBeforeTheyCrossXGMI(t *testing.T) {
	const partitions, count = 8, 2 * 5 * 4 * 2500
	// Five partitions of one package and six of another, in no order.
	gpus := []int{8, 0, 3, 9, 1, 13, 2, 10, 4, 12, 11}
	w, _ := newWorldOn(t, writeTopology(t, topotest.MI300X(2, partitions)), gpus...)
	w.runEveryPlan(t)
	for _, algorithm := range []shoal.Algorithm{shoal.Ring, shoal.Tree} {
		o, crossing := w.run(t, trial{Collective: plan.AllReduce, Algorithm: algorithm, Type: shoal.Int32, Count: count}), 0
		for from, row := range o.sent {
			for to, bytes := range row {
				if gpus[from]/partitions != gpus[to]/partitions {
					crossing += int(bytes)
				}
			}
		}
		if want := 2 * 4 * count; crossing != want {
			t.Errorf("%v sent %d bytes between the packages, want %d", algorithm, crossing, want)
		}
	}
}

func TestRingsTakeOnlyTheLinksThatExist(t *testing.T) {
	gpus := []int{0, 1, 2, 3, 4, 5, 6, 7}
	w, machine := newWorldOn(t, topotest.Shared(t, "topology/mi250x-8gcd-4nic.xml"), gpus...)
	w.runEveryPlan(t)
	o, ways := w.run(t, trial{Collective: plan.AllReduce, Algorithm: shoal.Ring, Type: shoal.Int32, Count: 9999}), machine.Connections()
	for from, row := range o.sent {
		for to, bytes := range row {
			if bytes > 0 && ways[from][to].Kind != topo.XGMI {
				t.Errorf("rank %d sent rank %d %d bytes over %s", from, to, bytes, ways[from][to].Kind)
			}
		}
	}
}

func TestTopologyFiles(t *testing.T) {
	bothEngines(t, func(t *testing.T, e engine) {
		dump := filepath.Join(t.TempDir(), "dump.xml")
		t.Setenv("NCCL_TOPO_DUMP_FILE", dump)
		t.Setenv("NCCL_TOPO_FILE", filepath.Join(t.TempDir(), "absent.xml"))
		newWorld(t, e, 2).run(t, trial{Type: shoal.Int32, Count: 99})
		machine, err := topo.ReadFile(dump)
		must(t, err)
		if found, _ := topo.Discover(topo.SysfsRoot, topo.NVMLLibrary); string(found.XML()) != string(machine.XML()) {
			t.Errorf("dumped\n%s\nbut the machine is\n%s", machine.XML(), found.XML())
		}
		if e == onGPU && realGPU() && len(machine.GPUs) == 0 {
			t.Errorf("there is no GPU in\n%s", machine.XML())
		}
	})

	t.Setenv("SHOAL_TOPO_FILE", writeTopology(t, "<system version='1'>\n<cpu numaid='zero'/></system>"))
	_, err := shoal.Local(background, 2, shoal.OnGPU(0))
	if err == nil || !strings.Contains(err.Error(), "SHOAL_TOPO_FILE") || !strings.Contains(err.Error(), "topology.xml:2:") {
		t.Errorf("a wrong file gave %v", err)
	}
}

const railBytes = 1 << 20

var besideANIC = defineRole("beside-a-nic", func() error {
	emulated, err := emulateGPUs(os.Getenv("SHOAL_TEST_BUSID"))
	if err != nil {
		return err
	}
	devicetest.UseDriver(emulated)
	comm, err := shoal.Init(background, shoal.OnGPU(0))
	if err != nil {
		return err
	}
	m, err := newMember(comm, onGPU, 0, defaultMemory)
	if err == nil {
		err = m.play(trial{Collective: plan.AllReduce, Algorithm: shoal.Ring, Type: shoal.Int32, Count: railBytes / 4})
	}
	return errors.Join(err, comm.Close())
})

func TestDataLeavesThroughTheNICBesideTheGPU(t *testing.T) {
	f := newFabric(t, 2)
	for rail := range 2 {
		f[0].shell("ip link add rail%d up type veth peer name rail%[1]d netns %d", rail, f[1].holder.pid())
		for i, m := range f {
			m.shell("ip link set rail%d up; ip address add 10.79.%[1]d.%d/24 dev rail%[1]d", rail, i+1)
		}
	}
	file := writeTopology(t, strings.ReplaceAll(topotest.MI300X(2, 1), "mlx5_", "rail"))
	var job networkedJob
	for rank, place := range jobEnvironments(2) {
		job = append(job, besideANIC.start(t, f[rank].enter(), append(place, "SHOAL_COMM_ID=10.78.0.1:4000", "SHOAL_SECRET=sesame",
			"SHOAL_SOCKET_IFNAME=fabric,rail", "NCCL_TOPO_FILE="+file, "SHOAL_TEST_BUSID=0000:21:00.0")...))
	}
	job.finish()
	for i, m := range f {
		for name, carries := range map[string]bool{"fabric": false, "rail0": false, "rail1": true} {
			sent, err := strconv.Atoi(strings.TrimSpace(m.shell("cat /sys/class/net/%s/statistics/tx_bytes", name)))
			if must(t, err); carries != (sent >= railBytes) || !carries && sent > railBytes/10 {
				t.Errorf("machine %d sent %d bytes through %s", i, sent, name)
			}
		}
	}
}
