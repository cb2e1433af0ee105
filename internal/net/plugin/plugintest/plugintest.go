// Package plugintest builds a net plugin that checks how it is called. Its options are in testdata/options.h.
package plugintest

import (
	"embed"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"testing"

	"github.com/shoal/shoal/internal/dl"
)

// Versions are those that Shoal loads.
var Versions = []int{8, 9, 10, 11, 12}

//go:embed testdata
var sources embed.FS

// Plugin is a library of its own, so it shares no state with another.
type Plugin struct {
	Path   string
	tb     testing.TB
	report string
}

// Build takes options as NAME=VALUE. When the test ends, it fails if a call has broken a rule.
func Build(tb testing.TB, version int, options ...string) *Plugin {
	tb.Helper()
	if _, err := exec.LookPath("cc"); err != nil {
		tb.Skip("needs a C compiler")
	}
	// The loader knows a library by its path, and NCCL_NET_PLUGIN cannot hold the commas of a test's name.
	folder, err := os.MkdirTemp("", "net-plugin") //nolint:usetesting // see above
	if err == nil {
		tb.Cleanup(func() { _ = os.RemoveAll(folder) })
		err = os.CopyFS(folder, sources)
	}
	if err != nil {
		tb.Fatal(err)
	}
	p := &Plugin{Path: filepath.Join(folder, "libnccl-net.so"), tb: tb, report: filepath.Join(folder, "report")}
	cmd := exec.Command("cc", "-Wall", "-shared", "-fPIC", "-pthread", "-o", p.Path, filepath.Join(folder, "testdata/plugin.c"))
	for _, option := range append(options, fmt.Sprint("VERSION=", version), "REPORT="+strconv.Quote(p.report)) {
		cmd.Args = append(cmd.Args, "-D"+option)
	}
	if out, err := cmd.CombinedOutput(); err != nil {
		tb.Fatalf("%v\n%s", err, out)
	}
	if _, err := dl.Open(p.Path); err != nil {
		tb.Skipf("the C compiler does not build for %s: %v", runtime.GOARCH, err)
	}
	tb.Cleanup(func() {
		if broken := p.Reported("broken"); len(broken) > 0 {
			tb.Errorf("calls of the plugin broke its rules: %q", broken)
		}
	})
	return p
}

// Reported returns what the plugin has said under a key, in all processes.
func (p *Plugin) Reported(key string) (values []string) {
	text, err := os.ReadFile(p.report)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		p.tb.Fatal(err)
	}
	for line := range strings.Lines(string(text)) {
		if value, found := strings.CutPrefix(line, key+" "); found {
			values = append(values, strings.TrimSpace(value))
		}
	}
	return values
}

// Count adds up what is reported. A connection reports its traffic when it is closed.
func (p *Plugin) Count(key string) (sum int) {
	for _, value := range p.Reported(key) {
		n, err := strconv.Atoi(value)
		if err != nil {
			p.tb.Fatal(err)
		}
		sum += n
	}
	return sum
}
