// Package config reads Shoal's settings from the environment. Each is declared once, in the file of its topic.
package config

import (
	"errors"
	"fmt"
	"log/slog"
	"path/filepath"
	"strings"
	"time"
)

// Config holds the value of every setting. Start from Load or Default: the zero value has no defaults.
// The declarations of the settings say what each field means.
type Config struct {
	Timeout     time.Duration
	PeerTimeout time.Duration // 0 means never

	Selection
	Device
	Compression
	Topology

	SIMD string // "avx512", "avx2", "portable", or "" for the best available

	HostID       string
	SocketIfname string
	SocketFamily string // IPv4, IPv6, or "" for both
	CommID       string
	Secret       string
	P2PDisable   bool
	SHMDisable   bool

	Net string // TCP or UCX
	UCX string
	// These are "" to leave the choice to UCX.
	IBHCA, IBGIDIndex, IBTrafficClass string

	Debug slog.Level

	spellings map[string]string
}

// The values of Config.SocketFamily.
const (
	IPv4 = "AF_INET"
	IPv6 = "AF_INET6"
)

// LoadFrom reads the settings through lookup. An empty variable counts as unset. The error lists every
// bad value.
func LoadFrom(lookup func(string) (string, bool)) (*Config, error) {
	c := &Config{spellings: map[string]string{}}
	var problems []error
	for _, s := range settings {
		variable, text := s.find(lookup)
		if text == "" {
			continue
		}
		if variable != "" {
			c.spellings[s.name] = variable
		}
		if err := s.field.set(c, variable, text); err != nil {
			problems = append(problems, fmt.Errorf("%s=%q: %w", variable, text, err))
		}
	}
	if err := errors.Join(problems...); err != nil {
		return nil, err
	}
	if c.CacheDir == "" {
		c.CacheDir = defaultCacheDir(lookup)
	}
	return c, nil
}

// Default returns the settings of an empty environment. It has no cache directory.
func Default() *Config {
	c, err := LoadFrom(func(string) (string, bool) { return "", false })
	if err != nil {
		panic("config: a default is invalid: " + err.Error())
	}
	return c
}

// Spelling returns the variable through which the user gave the named setting, such as
// "NCCL_MAX_CTAS" for "SHOAL_MAX_BLOCKS". For a setting that was not given it returns name.
func (c *Config) Spelling(name string) string {
	if variable, ok := c.spellings[name]; ok {
		return variable
	}
	return name
}

// find returns the first of the setting's variables that is set, or else no variable and the default.
func (s setting) find(lookup func(string) (string, bool)) (variable, text string) {
	for _, name := range append([]string{s.name}, s.aliases...) {
		if value, _ := lookup(name); strings.TrimSpace(value) != "" {
			return name, value
		}
	}
	return "", s.initial
}

// defaultCacheDir follows os.UserCacheDir, which can only read the real environment.
func defaultCacheDir(lookup func(string) (string, bool)) string {
	if dir, _ := lookup("XDG_CACHE_HOME"); filepath.IsAbs(dir) {
		return filepath.Join(dir, "shoal")
	}
	if home, _ := lookup("HOME"); home != "" {
		return filepath.Join(home, ".cache", "shoal")
	}
	return ""
}
