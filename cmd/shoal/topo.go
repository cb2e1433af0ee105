package main

import (
	"fmt"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/shoal/shoal/internal/config"
	"github.com/shoal/shoal/internal/tools/show"
	"github.com/shoal/shoal/internal/topo"
)

// machineFlags say which machine a command looks at.
type machineFlags struct{ file, sysfs string }

func (f *machineFlags) addTo(cmd *cobra.Command) {
	cmd.Flags().StringVar(&f.file, "file", "", "read a topology `XML` file of NCCL or RCCL instead of this machine")
	cmd.Flags().StringVar(&f.sysfs, "sysfs", "", "read `DIR`, a copy of /sys/class/kfd/kfd/topology or of /sys, instead of this machine")
	cmd.MarkFlagsMutuallyExclusive("file", "sysfs")
}

// read also returns where the machine was read, and what the reader should know of it.
func (f *machineFlags) read() (m *topo.Machine, source string, notes []string, err error) {
	switch {
	case f.file != "":
		m, err = topo.ReadFile(f.file)
		return m, f.file, nil, err
	case f.sysfs != "":
		m, err = topo.ReadCopy(f.sysfs)
		return m, f.sysfs, nil, err
	}
	cfg, err := config.LoadFrom(os.LookupEnv)
	if err != nil {
		return nil, "", nil, err
	}
	file, err := topo.Configured(cfg)
	if err != nil {
		return nil, "", nil, err
	}
	found, err := topo.Discover(topo.SysfsRoot, topo.NVMLLibrary)
	if err != nil {
		notes = append(notes, err.Error())
	}
	if file == nil {
		return found, "this machine", notes, nil
	}
	if strangers := file.Strangers(found); strangers != nil {
		notes = append(notes, fmt.Sprintf("The file names devices that were not found here: %s.", strings.Join(strangers, ", ")))
	}
	return file.Over(found), "this machine and its topology file", notes, nil
}

func newTopoCommand() *cobra.Command {
	var (
		from      machineFlags
		svg, dump string
		asJSON    bool
	)
	cmd := &cobra.Command{
		Use:   "topo",
		Short: "Show how GPUs, NICs and CPUs are linked",
		Long:  "Prints the link matrix of this machine, with NCCL_TOPO_FILE laid over it, or of a file or a copy of sysfs.",
		Example: `  shoal topo
  shoal topo --file node.xml --svg node.svg
  shoal topo --sysfs topology --dump node.xml`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			machine, source, notes, err := from.read()
			if err != nil {
				return err
			}
			report := show.New(machine, source)
			report.Notes = append(report.Notes, notes...)
			if dump != "" {
				if err := topo.Save(dump, machine.XML(), from.file); err != nil {
					return fmt.Errorf("--dump: %w", err)
				}
			}
			if svg != "" {
				if err := topo.Save(svg, report.SVG(), from.file); err != nil {
					return fmt.Errorf("--svg: %w", err)
				}
			}
			return printPlanReport(cmd, report, asJSON)
		},
	}
	from.addTo(cmd)
	cmd.Flags().StringVar(&svg, "svg", "", "also draw the machine in `FILE`")
	cmd.Flags().StringVar(&dump, "dump", "", "also write the machine as topology XML to `FILE`")
	cmd.Flags().BoolVar(&asJSON, "json", false, "print JSON")
	return cmd
}
