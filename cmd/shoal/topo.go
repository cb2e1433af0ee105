package main

import (
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/shoal/shoal/internal/tools/show"
	"github.com/shoal/shoal/internal/topo"
)

// hostsReport is what a file of several hosts gives.
type hostsReport struct {
	Hosts []*show.Report `json:"hosts"`
}

func (r hostsReport) String() string {
	texts := []string{fmt.Sprint(len(r.Hosts), " hosts")}
	for _, host := range r.Hosts {
		texts = append(texts, host.String())
	}
	return strings.Join(texts, "\n\n")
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
  shoal topo --machine mi300x
  shoal topo --file node.xml --svg node.svg
  shoal topo --sysfs topology --dump node.xml`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			hosts, notes, err := from.read()
			if err != nil {
				return err
			}
			if len(hosts) > 1 && dump+svg != "" {
				return errors.New("--dump and --svg take one host, and the file has several: add --host 0, or another number")
			}
			var all hostsReport
			for _, host := range hosts {
				all.Hosts = append(all.Hosts, show.New(host.Machine, host.Name))
			}
			if len(hosts) > 1 {
				return printPlanReport(cmd, all, asJSON)
			}
			machine, report := hosts[0].Machine, all.Hosts[0]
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
