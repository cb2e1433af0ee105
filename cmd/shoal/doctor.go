package main

import (
	"errors"
	"fmt"
	"os"

	"github.com/spf13/cobra"

	"github.com/shoal/shoal/internal/tools/doctor"
	"github.com/shoal/shoal/internal/tools/selftest"
)

type doctorFlags struct {
	doctor.Patient
	doctor.Hardware
	json, selftest bool
	size, report   string
	serve          string
}

func newDoctorCommand() *cobra.Command {
	var f doctorFlags
	cmd := &cobra.Command{
		Use:   "doctor [LOG...]",
		Short: "Find what is wrong with this machine, or with a job from its logs",
		Long: `Find what keeps collectives slow or stuck, and name the cause and a fix.

Without arguments it examines this machine and this environment. A LOG is the output of a job
that ran with NCCL_DEBUG=INFO, of nccl-tests, rccl-tests or shoal bench, or of nvidia-smi topo -m
or rocm-smi --showtopo.
The status is 1 if there is a problem.`,
		Example: `  shoal doctor
  shoal doctor --selftest
  srun -N 4 shoal doctor --selftest
  shoal doctor slurm-1234.out
  nvidia-smi topo -m | shoal doctor /dev/stdin
  shoal doctor all_reduce.log --gpu H100 --hosts 2`,
		RunE: f.run,
	}
	flags := cmd.Flags()
	flags.BoolVar(&f.json, "json", false, "print JSON")
	flags.StringVar(&f.Sysfs, "sysfs", "", "examine this copy of /sys, or of KFD's topology `folder`")
	flags.StringVar(&f.File, "file", "", "examine the machine in this topology `file`")
	flags.BoolVar(&f.LinkErrors, "link-errors", false, "also read xgmi_error, which clears it")
	flags.StringVar(&f.GPU, "gpu", "", "the `model` that a benchmark ran on, if its log does not say")
	flags.IntVar(&f.Hosts, "hosts", 0, "the number of hosts that a benchmark ran on, if its log does not say")
	flags.IntVar(&f.NetworkGbps, "network-gbps", 0, "the speed of all of one host's NICs in a benchmark (default: a usual NIC for each GPU)")
	flags.BoolVar(&f.selftest, "selftest", false, "also check every path between the GPUs, or under a launcher every RDMA adapter, for right results and speed")
	flags.StringVar(&f.size, "size", "64M", "the largest call of the self-test")
	flags.StringVar(&f.report, "report", "", "where the self-test saves its report (default shoal-selftest-DATE-TIME.json)")
	flags.StringVar(&f.serve, serveFlag, "", "")
	flags.Lookup(serveFlag).Hidden = true
	return cmd
}

func (f *doctorFlags) run(cmd *cobra.Command, logs []string) (err error) {
	if f.serve != "" {
		return selftest.Serve(cmd.Context(), f.serve)
	}
	if err := f.checkCombination(cmd, logs); err != nil {
		return err
	}
	f.Environ = os.Environ()
	var report *doctor.Report
	switch {
	case f.selftest:
		return f.runSelftest(cmd)
	case len(logs) > 0:
		report, err = doctor.ExamineLogs(logs, f.Hardware)
	default:
		report, _, err = doctor.ExamineMachine(f.Patient)
	}
	if err == nil {
		err = printPlanReport(cmd, report, f.json)
	}
	if err != nil {
		return err
	}
	return verdict(report)
}

// checkCombination refuses flags that would be passed over in silence.
func (f *doctorFlags) checkCombination(cmd *cobra.Command, logs []string) error {
	switch given := cmd.Flags().Changed; {
	case len(logs) > 0 && (f.selftest || f.LinkErrors || f.Sysfs != "" || f.File != ""):
		return errors.New("a log and a machine are examined apart: run shoal doctor once for each")
	case len(logs) == 0 && f.Hardware != doctor.Hardware{}:
		return errors.New("--gpu, --hosts and --network-gbps describe a benchmark: give its log too")
	case f.Sysfs != "" && f.File != "":
		return errors.New("give --sysfs or --file, not both; to check a file against a machine, name it in NCCL_TOPO_FILE")
	case f.selftest && (f.Sysfs != "" || f.File != ""):
		return errors.New("the self-test runs on this machine: drop --sysfs and --file")
	case !f.selftest && (given("size") || given("report")):
		return errors.New("--size and --report belong to the self-test: add --selftest")
	}
	return nil
}

func verdict(report *doctor.Report) error {
	switch n := report.Problems(); n {
	case 0:
		return nil
	case 1:
		return errors.New("found 1 problem")
	default:
		return fmt.Errorf("found %d problems", n)
	}
}
