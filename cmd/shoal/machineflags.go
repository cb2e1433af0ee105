package main

import (
	"fmt"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/shoal/shoal/internal/config"
	"github.com/shoal/shoal/internal/topo"
)

// machineFlags say which machine a command looks at.
type machineFlags struct {
	file, sysfs, builtIn string
	host                 int
}

// everyHost is the default of --host.
const everyHost = -1

func (f *machineFlags) addTo(cmd *cobra.Command) {
	cmd.Flags().StringVar(&f.file, "file", "", "read a topology `XML` file of NCCL or RCCL instead of this machine")
	cmd.Flags().StringVar(&f.sysfs, "sysfs", "", "read `DIR`, a copy of /sys/class/kfd/kfd/topology or of /sys, instead of this machine")
	cmd.Flags().StringVar(&f.builtIn, "machine", "", "take a built-in host of 8 GPUs instead of this machine: "+topo.BuiltInNames())
	cmd.Flags().IntVar(&f.host, "host", everyHost, "of a file that holds several hosts, take only the one with this `number`, from 0")
	cmd.Flags().Lookup("host").DefValue = "0" // so that the help shows no default
	cmd.MarkFlagsMutuallyExclusive("file", "sysfs", "machine")
}

// read also returns what the reader should know of the hosts. Their names say where they were read.
func (f *machineFlags) read() (hosts []topo.Host, notes []string, err error) {
	one := topo.Host{Name: f.sysfs}
	switch {
	case f.file != "":
		hosts, err = topo.ReadHosts(f.file)
	case f.sysfs != "":
		one.Machine, err = topo.ReadCopy(f.sysfs)
	case f.builtIn != "":
		one.Name, notes = "built-in "+strings.ToLower(f.builtIn), []string{"This is a usual machine of its kind, with made-up bus ids."}
		one.Machine, err = topo.BuiltIn(f.builtIn)
	default:
		one, notes, err = readThisMachine()
	}
	if hosts == nil {
		hosts = []topo.Host{one}
	}
	switch {
	case err != nil || f.host == everyHost:
		return hosts, notes, err
	case f.host < 0 || f.host >= len(hosts):
		return nil, nil, fmt.Errorf("there is no host %d: give --host a number from 0 to %d", f.host, len(hosts)-1)
	}
	return hosts[f.host:][:1], notes, nil
}

func readThisMachine() (host topo.Host, notes []string, err error) {
	cfg, err := config.LoadFrom(os.LookupEnv)
	if err != nil {
		return host, nil, err
	}
	file, err := topo.Configured(cfg)
	if err != nil {
		return host, nil, err
	}
	found, err := topo.Discover(topo.SysfsRoot, topo.NVMLLibrary)
	if err != nil {
		notes = append(notes, err.Error())
	}
	if file == nil {
		return topo.Host{Name: "this machine", Machine: found}, notes, nil
	}
	if strangers := file.Strangers(found); strangers != nil {
		notes = append(notes, fmt.Sprintf("The file names devices that were not found here: %s.", strings.Join(strangers, ", ")))
	}
	return topo.Host{Name: "this machine and its topology file", Machine: file.Over(found)}, notes, nil
}
