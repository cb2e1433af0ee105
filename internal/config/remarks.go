package config

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync"
)

// Remark says what became of a variable, or of a line of a conf file.
type Remark struct {
	Kind     RemarkKind
	Variable Variable
	Text     string
	Fix      string // may be empty unless the remark is a warning
}

// RemarkKind orders remarks by their weight. The last two are warnings.
type RemarkKind int

// The kinds of remark.
const (
	Applied RemarkKind = iota
	NoEffect
	Ignored // wholly or in part, because of its value or its form
	Misspelt
)

func (c *Config) remark(kind RemarkKind, v Variable, text, fix string) {
	c.remarks = append(c.remarks, Remark{kind, v, text, fix})
}

func (c *Config) remarkedOn(v Variable) bool {
	return slices.ContainsFunc(c.remarks, func(r Remark) bool { return r.Variable == v })
}

// judge remarks on what became of a variable, unless that has been done.
func (c *Config) judge(v Variable) {
	if c.remarkedOn(v) {
		return
	}
	if s, ours := settingsBySpelling()[v.Name]; ours {
		c.judgeSetting(s, v)
		return
	}
	if readElsewhere(v.Name) && v.Origin == "" {
		if v.Name == "NCCL_COMM_BLOCKING" { // libnccl reads it, and leaves the warning to us
			c.interpret(v)
		}
		return
	}
	where := v.Name
	if v.Origin != "" {
		where += " (" + v.Origin + ")"
	}
	stem, related := cutLibrary(v.Name)
	if meant := likelyMeant(v.Name); meant != "" {
		c.remark(Misspelt, v, where+" is unknown, and has no effect", "did you mean "+meant+"?")
	} else if _, ours := settingsBySpelling()["SHOAL_"+stem]; related && ours {
		c.remark(NoEffect, v, where+" has no effect on Shoal", "its own setting is SHOAL_"+stem)
	} else if related || v.Origin != "" {
		c.remark(NoEffect, v, where+" has no effect on Shoal", "")
	}
}

func (c *Config) judgeSetting(s setting, v Variable) {
	used, given := c.given[s.name]
	if !given {
		return // the value is bad, and has been reported
	}
	shown := v
	if s.name == "SHOAL_SECRET" {
		shown.Value = "(hidden)"
	}
	switch why := c.idle(s.name); {
	case used != v && used.Value == v.Value:
	case used != v:
		by := used.Name + " in " + cmp.Or(used.Origin, "the environment")
		c.remark(NoEffect, shown, fmt.Sprintf("%v has no effect: %s takes precedence", shown, by), "")
	case why != "":
		c.remark(NoEffect, shown, fmt.Sprintf("%v has no effect on Shoal", shown), why)
	default:
		c.remark(Applied, shown, fmt.Sprintf("%s set by %s to %s", v.Name, cmp.Or(v.Origin, "environment"), shown.Value), "")
	}
}

// idle says why a setting does nothing beside the others, or returns "".
func (c *Config) idle(name string) string {
	switch {
	case c.Net == TCP && slices.Contains([]string{"SHOAL_IB_HCA", "SHOAL_IB_GID_INDEX", "SHOAL_IB_TC"}, name):
		return "hosts were told to talk over TCP; for RDMA, unset NCCL_NET and NCCL_IB_DISABLE"
	case name == "SHOAL_DEBUG_SUBSYS" && c.Debug > slog.LevelInfo:
		return "it selects among the lines of NCCL_DEBUG=INFO, so set that too"
	case name == "SHOAL_IB_DISABLE" && c.IBDisable && c.Net == UCX:
		return "UCX was asked for by name; for TCP, set SHOAL_NET=tcp"
	}
	return ""
}

var settingsBySpelling = sync.OnceValue(func() map[string]setting {
	all := map[string]setting{}
	for _, s := range settings {
		for _, name := range s.spellings() {
			all[name] = s
		}
	}
	return all
})

// readElsewhere knows the variables that belong to front ends, launchers, builds and benchmarks.
func readElsewhere(name string) bool {
	stem, related := cutLibrary(name)
	first, _, _ := strings.Cut(stem, "_")
	return related && (slices.Contains([]string{"TEST", "TESTS", "MPI", "TORCHCOMMS", "INCLUDE", "LIB", "ROOT", "HOME"}, first) ||
		slices.Contains([]string{"JOB", "REPLACE", "TOOLS", "BUILD", "VERSION", "DIR", "PATH", "COMM_BLOCKING"}, stem))
}

// logged holds the remarks that this process has made.
var logged sync.Map

func (c *Config) logRemarks() {
	for _, r := range c.remarks {
		level, text := slog.LevelInfo, r.Text
		if r.Kind >= Ignored {
			level = slog.LevelWarn
		}
		if r.Fix != "" {
			text += ": " + r.Fix
		}
		c.logOnce(level, text)
	}
}

func (c *Config) logOnce(level slog.Level, text string) {
	if log := c.Logger().With("subsystem", "ENV"); log.Enabled(context.Background(), level) {
		if _, before := logged.LoadOrStore(text, true); !before {
			log.Log(context.Background(), level, text)
		}
	}
}
