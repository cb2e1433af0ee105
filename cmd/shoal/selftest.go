package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/shoal/shoal/internal/bootstrap"
	"github.com/shoal/shoal/internal/config"
	"github.com/shoal/shoal/internal/textfile"
	"github.com/shoal/shoal/internal/tools/doctor"
	"github.com/shoal/shoal/internal/tools/selftest"
	"github.com/shoal/shoal/internal/topo"
)

// serveFlag makes the command a rank of one of the self-test's sessions.
const serveFlag = "selftest-session"

func (f *doctorFlags) runSelftest(cmd *cobra.Command) error {
	bytes, err := textfile.ParseSize(f.size)
	if err != nil || bytes < selftest.LeastBytes {
		return fmt.Errorf("--size %s: give %s or more", f.size, textfile.FormatSize(selftest.LeastBytes))
	}
	examined, machine, err := doctor.ExamineMachine(f.Patient)
	if err != nil {
		return err
	}
	ctx, stop := signal.NotifyContext(cmd.Context(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	var group *bootstrap.Group
	var report *selftest.Report
	cfg, err := config.Load()
	if err == nil {
		group, err = bootstrap.FromLauncher(ctx, cfg)
	}
	if err == nil {
		if selftest.SpansHosts(group) {
			report, err = selftest.BetweenHosts(ctx, group, cfg, examined, machine, bytes)
		}
		err = errors.Join(err, group.Close(nil))
		if group.Rank() != 0 { // one report is enough, and a launcher would end rank 0 if another failed first
			return err
		}
	}
	if err == nil && report == nil {
		report, err = testGPUs(ctx, cmd, examined, machine, bytes)
	}
	if err != nil {
		// What the examination found may be the reason, and the counters that it read are gone.
		examined.Add(doctor.Problem, "selftest-failed", "the self-test could not run", "do what the error on standard error says")
		return errors.Join(err, printPlanReport(cmd, examined, f.json))
	}
	if err := errors.Join(printPlanReport(cmd, report, f.json), f.saveSelftest(cmd, report)); err != nil {
		return err
	}
	return verdict(report.Report)
}

func testGPUs(ctx context.Context, cmd *cobra.Command, examined *doctor.Report, machine *topo.Machine, bytes int) (*selftest.Report, error) {
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	report, err := selftest.NewReport(examined, machine)
	if err != nil {
		return nil, fmt.Errorf("the self-test needs a GPU: %w", err)
	}
	sessions, run := report.Plan(bytes), selftest.InProcesses(self, "doctor", "--"+serveFlag)
	progress := newProgress(cmd.ErrOrStderr(), len(sessions))
	for _, session := range sessions {
		outcome := run(ctx, session)
		if ctx.Err() != nil {
			report.Add(doctor.Problem, "selftest-failed", fmt.Sprint("the self-test was interrupted at ", session), "run it again")
			break
		}
		report.Record(session, outcome)
		progress.advance()
	}
	progress.clear()
	report.JudgeSpeed()
	return report, nil
}

func (f *doctorFlags) saveSelftest(cmd *cobra.Command, report *selftest.Report) error {
	path := f.report
	if path == "" {
		path = time.Now().Format("shoal-selftest-20060102-150405.json")
	}
	text, err := json.MarshalIndent(report, "", "  ")
	if err == nil {
		err = os.WriteFile(path, append(text, '\n'), 0o644)
	}
	if err != nil {
		return fmt.Errorf("the report was not saved: %w; name another file in --report", err)
	}
	cmd.PrintErrf("The full report is in %s. Please send it to Shoal's maintainers, even if all is well.\n", path)
	return nil
}
