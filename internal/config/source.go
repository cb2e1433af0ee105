package config

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"iter"
	"maps"
	"os"
	"slices"
	"strings"
)

// Environ returns the environment. The C front ends replace it, because Go's is a copy made at start.
var Environ = os.Environ

// Getenv returns a variable of Environ.
func Getenv(name string) (value string) {
	for _, entry := range Environ() {
		if rest, found := strings.CutPrefix(entry, name+"="); found {
			value = rest
		}
	}
	return value
}

// ProcessDefaults are variables that apply only if no other source sets them. The C front ends set them before any is read.
var ProcessDefaults map[string]string

// programOrigin is the Origin of the defaults that a program gives.
const programOrigin = "the program"

// Variable is one assignment, in the environment or in a conf file.
type Variable struct {
	Name, Value string
	Origin      string // "file:line", or "" for the environment
}

func (v Variable) String() string {
	if v.Origin == "" {
		return fmt.Sprintf("%s=%q", v.Name, v.Value)
	}
	return fmt.Sprintf("%s=%q (%s)", v.Name, v.Value, v.Origin)
}

func (v Variable) isSet() bool { return strings.TrimSpace(v.Value) != "" }

// layer is the environment or one file, by the variables' names.
type layer map[string]Variable

func (l layer) get(name string) Variable { return l[name] }

// sources are in the order of precedence.
type sources []func(name string) Variable

// all yields those of the names that are set, source by source.
func (from sources) all(names ...string) iter.Seq[Variable] {
	return func(yield func(Variable) bool) {
		for _, get := range from {
			for _, name := range names {
				if v := get(name); v.isSet() && !yield(v) {
					return
				}
			}
		}
	}
}

// find returns the first of the names that is set in the first source that sets any.
func (from sources) find(names ...string) (Variable, bool) {
	for v := range from.all(names...) {
		return v, true
	}
	return Variable{}, false
}

type defaultsKey struct{}

// WithDefaults returns a context under which LoadFor falls back on these variables.
func WithDefaults(ctx context.Context, variables map[string]string) context.Context {
	return context.WithValue(ctx, defaultsKey{}, variables)
}

// Load reads the settings from the environment and the conf files, afresh at every call. It logs what it finds
// remarkable, once in the life of the process.
func Load() (*Config, error) { return LoadFor(context.Background()) }

// LoadFor is Load, with the context's defaults for the settings that the user does not give.
func LoadFor(ctx context.Context) (*Config, error) {
	defaults, _ := ctx.Value(defaultsKey{}).(map[string]string)
	review := survey(usersOwn(Environ()), defaults)
	if err := errors.Join(slices.DeleteFunc(review.Problems, review.Config.postpone)...); err != nil {
		return nil, err
	}
	review.Config.logRemarks()
	return review.Config, nil
}

// Review holds the settings that an environment and its conf files give, with their problems and remarks.
type Review struct {
	// Config has the default of each setting that has one of the Problems, which are *ValueErrors.
	Config   *Config
	Problems []error
	Remarks  []Remark

	from sources
}

// Examine is Load for any environment, but it neither fails nor logs.
func Examine(environ []string) Review { return survey(environ, nil) }

// Find returns the first of the variables that is set, whether or not it is a setting.
func (r Review) Find(names ...string) (Variable, bool) { return r.from.find(names...) }

func survey(environ []string, defaults map[string]string) Review {
	environment := layer{}
	for _, entry := range environ {
		name, value, _ := strings.Cut(entry, "=")
		environment[name] = Variable{Name: name, Value: value}
	}
	files, unread := readConfFiles(environment)
	layers := append([]layer{environment}, files...)

	var r Review
	for _, l := range layers {
		r.from = append(r.from, l.get)
	}
	r.Config, r.Problems = read(append(slices.Clip(r.from), func(name string) Variable {
		return Variable{Name: name, Value: cmp.Or(defaults[name], ProcessDefaults[name]), Origin: programOrigin}
	}))
	r.Config.confFiles = files
	r.Config.remarks = append(r.Config.remarks, unread...)
	for _, l := range layers {
		for _, name := range slices.Sorted(maps.Keys(l)) {
			if l[name].isSet() {
				r.Config.judge(l[name])
			}
		}
	}
	r.Remarks = r.Config.remarks
	return r
}
