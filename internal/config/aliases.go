package config

import (
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
)

// assigned is a variable with its meaning, written as the SHOAL_ name would accept it.
type assigned struct {
	Variable
	meant string
}

// choose returns the variable that decides a setting.
func (c *Config) choose(s setting, from sources) (chosen assigned, found bool) {
	chosen, found = c.firstThatCounts(from, s.spellings())
	if !found || !s.lowestAlias || chosen.Name == s.name {
		return chosen, found
	}
	for _, alias := range s.aliases {
		if other, ok := c.firstThatCounts(from, withTwin(alias)); ok && atoi(other.meant) < atoi(chosen.meant) {
			chosen = other
		}
	}
	return chosen, true
}

// firstThatCounts is find, but passes over the aliases that NCCL would ignore.
func (c *Config) firstThatCounts(from sources, names []string) (assigned, bool) {
	for v := range from.all(names...) {
		if meant := c.interpret(v); meant != "" {
			return assigned{v, meant}, true
		}
	}
	return assigned{}, false
}

// interpret returns what a variable means, or "" for nothing, and remarks once on a value that is odd.
func (c *Config) interpret(v Variable) string {
	stem, _ := cutLibrary(v.Name)
	read := readings[stem]
	if read == nil || strings.HasPrefix(v.Name, "SHOAL_") {
		return v.Value
	}
	meant, advice := read(strings.TrimSpace(v.Value))
	switch {
	case c.remarkedOn(v):
	case meant == "" && advice == "":
		c.remark(NoEffect, v, fmt.Sprintf("%v is the default, and has no effect", v), "")
	case meant == "":
		c.remark(Ignored, v, fmt.Sprintf("%v is ignored", v), advice)
	case advice != "":
		c.remark(Ignored, v, fmt.Sprintf("%v is taken to mean %q", v, meant), advice)
	}
	return meant
}

// postpone keeps a problem for CheckChoices, if it is one of that kind.
func (c *Config) postpone(problem error) bool {
	bad, ok := errors.AsType[*ValueError](problem)
	if !ok || !slices.Contains(slices.Concat(withTwin("NCCL_ALGO"), withTwin("NCCL_PROTO")), bad.Variable.Name) {
		return false
	}
	c.postponed = errors.Join(c.postponed, problem)
	return true
}

// CheckChoices refuses a bad NCCL_ALGO or NCCL_PROTO, which Load lets through. For a single rank it only warns,
// because NCCL does not read them then.
func (c *Config) CheckChoices(ranks int) error {
	if c.postponed == nil || ranks > 1 {
		return c.postponed
	}
	c.logOnce(slog.LevelWarn, fmt.Sprint("a job of several ranks would not start with ", c.postponed))
	return nil
}

// Strict reports whether the user gave any of the settings under its SHOAL_ name.
func (c *Config) Strict(names ...string) bool {
	return slices.ContainsFunc(names, func(name string) bool { return c.given[name].Name == name })
}

// Excuse decides whether the failure to read a file that a setting names is fatal. NCCL starts without such files, so unless
// the setting is Strict, Excuse warns and returns nil. The caller then goes on without the file.
func (c *Config) Excuse(err error, name string) error {
	if err == nil || c.Strict(name) {
		return err
	}
	c.logOnce(slog.LevelWarn, fmt.Sprintf("going on without a file that cannot be used: %v; correct it, or unset %s", err, c.Spelling(name)))
	return nil
}
