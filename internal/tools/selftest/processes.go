package selftest

import (
	"cmp"
	"context"
	"encoding/gob"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/shoal/shoal/internal/tools/launch"
)

const (
	// callTimeout must outlast compiling the kernels, which the first session does.
	callTimeout    = time.Minute
	sessionTimeout = 5 * time.Minute
	sessionFile    = "session"
)

// InProcesses returns a way to run sessions in new processes. Their command gets a folder as its last argument,
// which it must pass to Serve.
func InProcesses(command ...string) func(context.Context, Session) Outcome {
	return func(ctx context.Context, s Session) (outcome Outcome) {
		dir, err := os.MkdirTemp("", "shoal-selftest")
		if outcome.fail(err); err != nil {
			return outcome
		}
		defer func() { _ = os.RemoveAll(dir) }()
		if outcome.fail(save(filepath.Join(dir, sessionFile), s)); outcome.Error != "" {
			return outcome
		}

		var printed strings.Builder
		job := launch.Job{
			Ranks: len(s.GPUs), Command: append(slices.Clip(command), dir), Env: s.environment(),
			Grace: launch.DefaultGrace, Stdout: &printed, Stderr: &printed,
		}
		if s.Path == PeerAccess {
			job.Ranks = 1
		}
		ctx, cancel := context.WithTimeoutCause(ctx, sessionTimeout, fmt.Errorf("its processes hung for %v", sessionTimeout))
		defer cancel()
		failure := launch.Run(ctx, job)

		ranks := make([]Outcome, job.Ranks)
		for rank := range ranks {
			if err := load(filepath.Join(dir, strconv.Itoa(rank)), &ranks[rank]); err != nil {
				ranks[rank].fail(fmt.Errorf("%w: %.600s", cmp.Or(failure, err), printed.String()))
				first, failed := errors.AsType[*launch.Failure](failure)
				ranks[rank].Secondary = failed && first.Rank != rank
			}
		}
		return merge(ranks)
	}
}

// environment overrides the user's settings that would make a session test another path than it says.
func (s Session) environment() []string {
	env := []string{
		fmt.Sprint("SHOAL_P2P_DISABLE=", !s.Path.usesPeerMemory()), "SHOAL_P2P_LEVEL=SYS",
		fmt.Sprint("SHOAL_SHM_DISABLE=", s.Path == Network), "SHOAL_NET=tcp",
		"SHOAL_LOW_PRECISION=off", "SHOAL_DETERMINISTIC=0", fmt.Sprint("SHOAL_TIMEOUT=", callTimeout),
	}
	if s.Path == PeerAccess && s.GPUs[0] == s.GPUs[1] {
		// Ranks that share a context need a hardware queue each.
		env = append(env, "CUDA_DEVICE_MAX_CONNECTIONS=32")
	}
	return env
}

// Serve is the part of InProcesses that runs in the new processes.
func Serve(ctx context.Context, dir string) error {
	var s Session
	if err := load(filepath.Join(dir, sessionFile), &s); err != nil {
		return err
	}
	rank, err := strconv.Atoi(os.Getenv("RANK"))
	if err != nil || rank < 0 || rank >= len(s.GPUs) {
		return errors.New("only the self-test itself starts its ranks: run shoal doctor --selftest")
	}
	var outcome Outcome
	if s.Path == PeerAccess {
		outcome = RunHere(ctx, s)
	} else {
		outcome = runRank(ctx, s, rank)
	}
	if err := save(filepath.Join(dir, strconv.Itoa(rank)), outcome); err != nil || outcome.Error == "" {
		return err
	}
	return errors.New(outcome.Error) // so that the launcher ends ranks that wait for this one to join
}

func save(path string, value any) error {
	file, err := os.Create(path)
	if err != nil {
		return err
	}
	return errors.Join(gob.NewEncoder(file).Encode(value), file.Close())
}

func load(path string, value any) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	return errors.Join(gob.NewDecoder(file).Decode(value), file.Close())
}
