package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/shoal/shoal/internal/status"
)

// watchPause is the rest between two looks of --watch.
const watchPause = time.Second

func newStatusCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "status [PID...]",
		Short: "Show what the ranks of running jobs are doing, and who holds them up",
		Long: "Shows every communicator that has a rank in one of your processes on this host, or in the given ones, and gives " +
			"one verdict for each job: who holds everyone up, and in what. It follows waits across communicators and hosts.",
	}
	asJSON := cmd.Flags().Bool("json", false, "print JSON")
	watch := cmd.Flags().Bool("watch", false, "keep the verdict on the screen, until Ctrl-C")
	tracePath := cmd.Flags().String("trace", "", "also write the ranks' recent calls to this `file`, for Perfetto")
	cmd.MarkFlagsMutuallyExclusive("watch", "trace")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		pids, err := parsePIDs(args)
		if err != nil {
			return err
		}
		if *watch {
			return watchStatus(cmd, pids, *asJSON)
		}
		found, err := status.Search{PIDs: pids, LongTraces: *tracePath != ""}.Run(cmd.Context())
		if err != nil {
			return err
		}
		if *tracePath != "" {
			if err := saveTrace(*tracePath, found); err != nil {
				return fmt.Errorf("--trace: %w", err)
			}
		}
		return printPlanReport(cmd, found.Summarize(), *asJSON)
	}
	return cmd
}

func parsePIDs(args []string) (pids []int, err error) {
	pids = make([]int, len(args))
	for i, arg := range args {
		if pids[i], err = strconv.Atoi(arg); err != nil || pids[i] < 1 {
			return nil, fmt.Errorf("%q is not a pid: give a rank's process number, or nothing for all", arg)
		}
	}
	return pids, nil
}

// untilInterrupted returns a context that Ctrl-C or a request to terminate ends.
func untilInterrupted(cmd *cobra.Command) (context.Context, context.CancelFunc) {
	return signal.NotifyContext(cmd.Context(), os.Interrupt, syscall.SIGTERM)
}

func watchStatus(cmd *cobra.Command, pids []int, asJSON bool) error {
	ctx, stop := untilInterrupted(cmd)
	defer stop()
	for {
		found, err := status.Find(ctx, pids...)
		switch {
		case ctx.Err() != nil:
			return nil
		case err != nil:
		case asJSON:
			err = json.NewEncoder(cmd.OutOrStdout()).Encode(found.Summarize())
		default:
			err = showFrame(cmd.OutOrStdout(), time.Now().Format(time.DateTime)+"\n"+found.Summarize().Brief())
		}
		if err != nil {
			return err
		}
		select {
		case <-ctx.Done():
		case <-time.After(watchPause):
		}
	}
}

// showFrame replaces what a terminal shows with as much of the text as fits. Elsewhere frames follow each other.
func showFrame(out io.Writer, text string) error {
	frame := text + "\n\n"
	if file, ok := out.(*os.File); ok {
		if width, height, err := term.GetSize(int(file.Fd())); err == nil && width > 0 {
			frame = "\x1b[H\x1b[2J"
			for line := range strings.SplitSeq(text, "\n") {
				if height -= 1 + len(line)/width; height < 1 {
					break
				}
				frame += line + "\n"
			}
		}
	}
	_, err := io.WriteString(out, frame)
	return err
}

func saveTrace(path string, found status.Findings) error {
	file, err := os.Create(path)
	if err != nil {
		return err
	}
	return errors.Join(status.WriteTrace(file, found.Surveys...), file.Close())
}
