package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"time"
)

// startMPS starts a daemon that only this process's children know of. It lets their kernels run side by side.
func startMPS(ctx context.Context) (stop func() error, err error) {
	dir, err := os.MkdirTemp("", "shoal-mps")
	if err != nil {
		return nil, err
	}
	err = errors.Join(os.Setenv("CUDA_MPS_PIPE_DIRECTORY", dir), os.Setenv("CUDA_MPS_LOG_DIRECTORY", dir))
	if err == nil {
		err = controlMPS(ctx, "", "-d")
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("start MPS, or pass --mps=false: %w", err), os.RemoveAll(dir))
	}
	return func() error {
		ctx := context.WithoutCancel(ctx)
		// The plain form waits for clients, which may never leave after a failure.
		if controlMPS(ctx, "quit") != nil {
			if err := controlMPS(ctx, "quit -t 1"); err != nil {
				return fmt.Errorf("stop the MPS daemon in %s: %w", dir, err)
			}
		}
		_ = os.RemoveAll(dir) // the daemon may still be writing its log
		return nil
	}, nil
}

func controlMPS(ctx context.Context, command string, flags ...string) error {
	ctx, cancel := context.WithTimeout(ctx, 15*time.Second)
	defer cancel()
	cmd := exec.CommandContext(ctx, "nvidia-cuda-mps-control", flags...)
	if command != "" {
		cmd.Stdin = strings.NewReader(command + "\n")
	}
	cmd.Stdout, cmd.Stderr = os.Stderr, os.Stderr
	return cmd.Run()
}
