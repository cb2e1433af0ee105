// Package config reads Shoal's settings from the environment and NCCL's conf files. Each is declared once, in the
// file of its topic.
package config

import (
	"cmp"
	"errors"
	"fmt"
	"path/filepath"
)

// Config holds the value of every setting. Start from Load or Default: the zero value has no defaults.
// The declarations of the settings say what each field means.
type Config struct {
	Waiting
	Selection
	Device
	Compression
	Topology
	Networking
	InfiniBand
	Plugins

	SIMD string // "avx512", "avx2", "neon", "portable", or "" for the best available

	HostID       string
	SocketIfname string
	SocketFamily string // IPv4, IPv6, or "" for both
	CommID       string
	Secret       string
	P2PDisable   bool
	P2PLevel     string // one of NCCL's names, or ""
	SHMDisable   bool

	UCX             string
	UCXDeviceMemory bool

	Logging
	Tracing
	ConfFile string

	given     map[string]Variable // by the setting's name
	remarks   []Remark
	postponed error // see CheckChoices
}

// The values of Config.SocketFamily.
const (
	IPv4 = "AF_INET"
	IPv6 = "AF_INET6"
)

// LoadFrom reads the settings through lookup alone. An empty variable counts as unset. The error lists every
// bad value.
func LoadFrom(lookup func(string) (string, bool)) (*Config, error) {
	c, problems := read(sources{func(name string) Variable {
		value, _ := lookup(name)
		return Variable{Name: name, Value: value}
	}})
	if err := errors.Join(problems...); err != nil {
		return nil, err
	}
	return c, nil
}

// read leaves a setting with a bad value at its default.
func read(from sources) (c *Config, problems []error) {
	c = &Config{given: map[string]Variable{}}
	for _, s := range settings {
		if v, found := c.choose(s, from); found {
			err := s.field.set(c, v.Name, v.meant)
			if err == nil {
				c.given[s.name] = v.Variable
				continue
			}
			problems = append(problems, &ValueError{v.Variable, err})
			s.field.clear(c)
		}
		if s.initial == "" {
			continue
		}
		if err := s.field.set(c, "", s.initial); err != nil {
			problems = append(problems, &ValueError{Variable{Name: s.name, Value: s.initial}, err})
		}
	}
	c.derive(from)
	return c, problems
}

// derive applies what one setting means for another.
func (c *Config) derive(from sources) {
	if c.CacheDir == "" {
		c.CacheDir = defaultCacheDir(from)
	}
	c.Timeout = cmp.Or(c.Timeout, Forever)
	c.readPin(from)
	c.P2PDisable = c.P2PDisable || c.P2PLevel == noP2P
	if c.IBDisable && c.Net == VerbsIfAble {
		c.Net = TCP
	}
}

// ValueError reports a variable whose value cannot be used.
type ValueError struct {
	Variable Variable
	Remedy   error
}

func (e *ValueError) Error() string { return fmt.Sprintf("%v: %v", e.Variable, e.Remedy) }
func (e *ValueError) Unwrap() error { return e.Remedy }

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
func (c *Config) Spelling(name string) string { return cmp.Or(c.given[name].Name, name) }

// defaultCacheDir follows os.UserCacheDir, which can only read the real environment.
func defaultCacheDir(from sources) string {
	if dir, _ := from.find("XDG_CACHE_HOME"); filepath.IsAbs(dir.Value) {
		return filepath.Join(dir.Value, "shoal")
	}
	if home, found := from.find("HOME"); found {
		return filepath.Join(home.Value, ".cache", "shoal")
	}
	return ""
}
