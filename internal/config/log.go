package config

import (
	"errors"
	"log/slog"
	"os"
	"strings"
)

const levelNone = slog.LevelError + 4

var logLevel = kind[slog.Level]{"`none`, `error`, `warn`, `info`, `trace`", func(text string) (slog.Level, error) {
	switch strings.ToLower(text) {
	case "none":
		return levelNone, nil
	case "error":
		return slog.LevelError, nil
	case "warn", "version":
		return slog.LevelWarn, nil
	case "info", "abort":
		return slog.LevelInfo, nil
	case "trace", "debug":
		return slog.LevelDebug, nil
	}
	return 0, errors.New("write one of none, error, warn, info, trace")
}}

// Logger returns a logger that writes to standard error at the configured level.
func (c *Config) Logger() *slog.Logger {
	handler := slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: c.Debug})
	return slog.New(handler).With("lib", "shoal", "pid", os.Getpid())
}
