package config

import (
	"context"
	"os"
	"strings"
)

// Environ returns the environment. The C front ends replace it, because Go's is a copy made at start.
var Environ = os.Environ

type defaultsKey struct{}

// WithDefaults returns a context under which LoadFor falls back on these variables.
func WithDefaults(ctx context.Context, variables map[string]string) context.Context {
	return context.WithValue(ctx, defaultsKey{}, variables)
}

// Load reads the settings from the environment, afresh at every call.
func Load() (*Config, error) { return LoadFor(context.Background()) }

// LoadFor is Load, with the context's defaults for the settings that the environment does not give.
func LoadFor(ctx context.Context) (*Config, error) {
	variables := map[string]string{}
	for _, entry := range Environ() {
		name, value, _ := strings.Cut(entry, "=")
		variables[name] = value
	}
	lookup := func(name string) (string, bool) { return variables[name], true }
	defaults, _ := ctx.Value(defaultsKey{}).(map[string]string)
	for _, s := range settings {
		if given, _ := s.find(lookup); given == "" && defaults[s.name] != "" {
			variables[s.name] = defaults[s.name]
		}
	}
	return LoadFrom(lookup)
}
