package config

import (
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"slices"
	"strings"

	"github.com/shoal/shoal/internal/debuglog"
)

// Logging holds the settings of the log.
type Logging struct {
	Debug      slog.Level
	Subsystems []string
	DebugFile  string
}

var logSettings = []setting{
	{
		name: "SHOAL_DEBUG", aliases: []string{"NCCL_DEBUG"}, initial: "warn",
		field: bind(logLevel, func(c *Config) *slog.Level { return &c.Debug }),
		help:  "How much is [logged](#the-log). NCCL's `VERSION` means `warn`, and `ABORT` means `info`.",
	},
	{
		name: "SHOAL_DEBUG_SUBSYS", aliases: []string{"NCCL_DEBUG_SUBSYS"}, initial: "INIT,BOOTSTRAP,ENV",
		field: bind(subsystems, func(c *Config) *[]string { return &c.Subsystems }),
		help:  "The subsystems whose `info` and `trace` lines are logged, by NCCL's names for them, or `ALL`.",
	},
	{
		name: "SHOAL_DEBUG_FILE", aliases: []string{"NCCL_DEBUG_FILE"}, unset: "[a standard stream](#the-log)",
		field: bind(path, func(c *Config) *string { return &c.DebugFile }),
		help:  "The file for the log, which is emptied first. `%h` stands for the host and `%p` for the process.",
	},
}

const levelNone = slog.LevelError + 4

var logLevel = kind[slog.Level]{"`none`, `error`, `warn`, `info`, `trace`", func(text string) (slog.Level, error) {
	switch strings.ToLower(text) {
	case "none", "off", "0":
		return levelNone, nil
	case "error":
		return slog.LevelError, nil
	case "warn", "warning", "attn", "version":
		return slog.LevelWarn, nil
	case "info", "abort":
		return slog.LevelInfo, nil
	case "trace", "debug":
		return slog.LevelDebug, nil
	}
	return 0, errors.New("write one of none, error, warn, info, trace")
}}

// subsystems passes over an unknown name beside a known one, since each NCCL adds some.
var subsystems = kind[[]string]{"`[^]name,name`", func(text string) ([]string, error) {
	text, inverted := strings.CutPrefix(strings.ToUpper(text), "^")
	names := splitList(text, ",")
	listed := func(name string) bool { return slices.Contains(names, name) || slices.Contains(names, "ALL") }
	if !slices.ContainsFunc(debuglog.Subsystems, listed) {
		return nil, fmt.Errorf("write ALL, or some of %s", strings.Join(debuglog.Subsystems, ","))
	}
	return slices.DeleteFunc(slices.Clone(debuglog.Subsystems), func(name string) bool { return listed(name) == inverted }), nil
}}

// Stdout is where the log goes when NCCL_DEBUG asks for it, as with NCCL. A command that prints data there replaces it.
var Stdout io.Writer = os.Stdout

// Logger returns a logger that writes as NCCL does. The attribute "subsystem" takes one of NCCL_DEBUG_SUBSYS's
// names, INIT by default, and "device" the GPU's ordinal.
func (c *Config) Logger() *slog.Logger {
	options := debuglog.Options{Level: c.Debug, Subsystems: c.Subsystems, File: c.DebugFile, Stream: os.Stderr}
	if c.Spelling("SHOAL_DEBUG") != "SHOAL_DEBUG" {
		options.Stream = Stdout
	}
	_, options.Banner = c.given["SHOAL_DEBUG"]
	return slog.New(debuglog.NewHandler(options))
}
