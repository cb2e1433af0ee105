package launch

import (
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// Cores returns the physical cores that this thread may use, each as the set of its hardware threads.
func Cores() ([]unix.CPUSet, error) {
	var allowed unix.CPUSet
	if err := unix.SchedGetaffinity(0, &allowed); err != nil {
		return nil, fmt.Errorf("list the usable cores: %w", err)
	}
	var cores []unix.CPUSet
	index := map[string]int{}
	for cpu, left := 0, allowed.Count(); left > 0; cpu++ {
		if !allowed.IsSet(cpu) {
			continue
		}
		left--
		siblings, err := os.ReadFile(fmt.Sprintf("/sys/devices/system/cpu/cpu%d/topology/thread_siblings_list", cpu))
		core, known := index[string(siblings)]
		if err != nil || !known {
			core, cores = len(cores), append(cores, unix.CPUSet{})
			index[string(siblings)] = core
		}
		cores[core].Set(cpu)
	}
	return cores, nil
}

// onCores calls start for each rank. To bind a rank it moves the calling thread, which must be locked,
// to the rank's core: the child inherits that before its runtime counts the processors.
func onCores(job Job, start func(rank int) error) error {
	var cores []unix.CPUSet
	if job.Bind {
		var original unix.CPUSet
		err := unix.SchedGetaffinity(0, &original)
		if err == nil {
			cores, err = Cores()
		}
		if err != nil {
			return err
		}
		defer func() { _ = unix.SchedSetaffinity(0, &original) }()
	}
	for rank := range job.Ranks {
		if job.Bind {
			if err := unix.SchedSetaffinity(0, &cores[rank%len(cores)]); err != nil {
				return fmt.Errorf("bind rank %d to a core: %w", rank, err)
			}
		}
		if err := start(rank); err != nil {
			return err
		}
	}
	return nil
}
