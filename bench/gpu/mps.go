package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/shoal/shoal/internal/tools/launch"
)

// startMPS starts a daemon that only this process's children know of.
func startMPS(ctx context.Context) (stop func() error, err error) {
	daemon, err := launch.StartMPS(ctx)
	if err != nil {
		return nil, fmt.Errorf("%w, or pass --mps=false", err)
	}
	for _, entry := range daemon.Env {
		name, value, _ := strings.Cut(entry, "=")
		if err := os.Setenv(name, value); err != nil {
			return nil, errors.Join(err, daemon.Stop())
		}
	}
	return daemon.Stop, nil
}
