package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"time"

	"github.com/spf13/cobra"

	"github.com/shoal/shoal/internal/tools/metrics"
)

func newMetricsCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "metrics [PID...]",
		Short: "Serve the counters of running jobs to Prometheus",
		Long: "Serves /metrics until it is interrupted. Each scrape asks your processes on this host, or the given ones, for their " +
			"calls, bytes, time and waiting, their stragglers, failures and adapters. Jobs may start and end meanwhile.",
	}
	address := cmd.Flags().String("listen", "127.0.0.1:9746", "the `host:port` to serve at; whoever reaches it can read the metrics")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		pids, err := parsePIDs(args)
		if err != nil {
			return err
		}
		ctx, stop := untilInterrupted(cmd)
		defer stop()
		listener, err := new(net.ListenConfig).Listen(ctx, "tcp", *address)
		if err != nil {
			return fmt.Errorf("cannot serve metrics: %w; give --listen a free host:port", err)
		}
		routes := http.NewServeMux()
		routes.Handle("GET /metrics", metrics.Handler(pids, "/sys"))
		server := &http.Server{Handler: routes, ReadHeaderTimeout: 10 * time.Second, IdleTimeout: 5 * time.Minute}
		defer context.AfterFunc(ctx, func() { _ = server.Close() })()
		fmt.Fprintf(cmd.OutOrStdout(), "Serving http://%v/metrics\n", listener.Addr())
		if err := server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
			return err
		}
		return nil
	}
	return cmd
}
