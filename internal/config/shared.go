package config

import (
	"fmt"
	"slices"
	"strings"
)

// Value is one setting in a normal form: two values that mean the same have the same Text.
type Value struct {
	Name string // the SHOAL_ name
	Text string
	// Negotiable means that the rank would let Settle replace the value.
	Negotiable bool
}

// Shared returns the settings that all ranks must agree on, and then the values that describe what was loaded.
func (c *Config) Shared(loaded ...Value) []Value {
	var values []Value
	for _, s := range settings {
		if s.shared {
			values = append(values, Value{Name: s.name, Text: s.field.text(c)})
		}
	}
	values = append(values, loaded...)
	for i := range values {
		values[i].Negotiable = c.negotiable(values[i].Name)
	}
	return values
}

// Disagreement compares what Shared returned on each rank. It returns nil, or an error that names the
// first setting that differs, two ranks and their values.
func Disagreement(byRank [][]Value) error {
	for rank := 1; rank < len(byRank); rank++ {
		if slices.Equal(byRank[0], byRank[rank]) {
			continue
		}
		for _, value := range slices.Concat(byRank[0], byRank[rank]) {
			first, other := textOf(byRank[0], value.Name), textOf(byRank[rank], value.Name)
			if first != other {
				return fmt.Errorf("%s is %s on rank 0 but %s on rank %d: give every rank the same value",
					withAliases(value.Name), first, other, rank)
			}
		}
	}
	return nil
}

func textOf(values []Value, name string) string {
	i := slices.IndexFunc(values, func(v Value) bool { return v.Name == name })
	if i < 0 {
		return "unknown"
	}
	return fmt.Sprintf("%q", values[i].Text)
}

func withAliases(name string) string {
	for _, s := range settings {
		if s.name == name && len(s.aliases) > 0 {
			return fmt.Sprintf("%s (or %s)", name, strings.Join(s.aliases, ", "))
		}
	}
	return name
}
