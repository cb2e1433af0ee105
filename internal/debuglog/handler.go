// Package debuglog writes log lines in NCCL's shape, so that operators' eyes and scripts can read them.
package debuglog

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/shoal/shoal/internal/version"
)

// Subsystems lists NCCL's and RCCL's.
var Subsystems = []string{
	"INIT", "COLL", "P2P", "SHM", "NET", "GRAPH", "TUNING", "ENV", "ALLOC", "CALL", "PROXY", "NVLS", "BOOTSTRAP", "REG",
	"PROFILE", "RAS", "DESTROY", "ALLOC_HOST", "VERBS",
}

// Options describes a log.
type Options struct {
	Level      slog.Level
	Subsystems []string  // those that log below slog.LevelWarn
	File       string    // with %h and %p; "" for the Stream
	Stream     io.Writer // also takes the log if the file cannot be written
	Banner     bool      // whether Announce prints
}

// Handler treats two attributes specially: "subsystem", of which "INIT,NET" names two, and "device".
type Handler struct {
	options   Options
	subsystem string // "" until one is given
	device    string
	group     string
	suffix    string
}

// NewHandler opens no file before there is a line for it.
func NewHandler(options Options) *Handler { return &Handler{options: options, device: "0"} }

// Enabled implements slog.Handler.
func (h *Handler) Enabled(_ context.Context, level slog.Level) bool {
	if level < h.options.Level {
		return false
	}
	if level >= slog.LevelWarn || h.subsystem == "" { // the record may yet name one
		return true
	}
	for name := range strings.SplitSeq(h.subsystem, ",") {
		if slices.Contains(h.options.Subsystems, name) {
			return true
		}
	}
	return false
}

// WithAttrs implements slog.Handler.
func (h *Handler) WithAttrs(attributes []slog.Attr) slog.Handler {
	derived := *h
	for _, attribute := range attributes {
		derived.add(attribute)
	}
	return &derived
}

// WithGroup implements slog.Handler.
func (h *Handler) WithGroup(name string) slog.Handler {
	derived := *h
	derived.group += name + "."
	return &derived
}

func (h *Handler) add(attribute slog.Attr) bool {
	switch value := attribute.Value.Resolve().String(); attribute.Key {
	case "":
	case "subsystem":
		h.subsystem = strings.ToUpper(value)
	case "device":
		h.device = value
	default:
		h.suffix += " " + h.group + attribute.Key + " " + value
	}
	return true
}

// Handle implements slog.Handler. Each line of a message gets the prefix, and all leave in one write.
func (h *Handler) Handle(ctx context.Context, record slog.Record) error {
	line := *h
	record.Attrs(line.add)
	if line.subsystem == "" {
		line.subsystem = "INIT"
	}
	if !line.Enabled(ctx, record.Level) {
		return nil
	}
	prefix := fmt.Sprintf("%s:%d:%d [%s] ", hostname(), os.Getpid(), unix.Gettid(), line.device)
	switch {
	case record.Level >= slog.LevelWarn:
		if record.PC != 0 { // a C front end's line has no source
			source, _ := runtime.CallersFrames([]uintptr{record.PC}).Next()
			prefix += fmt.Sprintf("%s:%d ", filepath.Base(source.File), source.Line)
		}
		prefix = fmt.Sprintf("[%s] %sNCCL WARN ", record.Time.Format(time.DateTime), prefix)
	case record.Level >= slog.LevelInfo:
		prefix += "NCCL INFO "
	default:
		prefix += "NCCL TRACE "
	}
	text := strings.TrimRight(record.Message+line.suffix, "\n")
	return h.write(prefix + strings.ReplaceAll(text, "\n", "\n"+prefix) + "\n")
}

// banner has the version that the NCCL front end reports.
const banner = "NCCL version 2.31.2+shoal"

// Announce prints which library this is, once in each file or stream.
func Announce(log *slog.Logger) {
	h, ours := log.Handler().(*Handler)
	if !ours || !h.options.Banner || h.options.Level > slog.LevelWarn {
		return
	}
	output.Lock()
	before := output.announced[h.options.File]
	output.announced[h.options.File] = true
	output.Unlock()
	if !before {
		_ = h.write(banner + "\nShoal version " + version.Number + "\n") // there is nowhere to report a failure
	}
}
