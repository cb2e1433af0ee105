package config

import (
	"slices"
	"strings"
)

// NCCLVariables returns, in order, the names of NCCL's variables that a setting answers to.
func NCCLVariables() (names []string) {
	for _, s := range settings {
		names = append(names, s.aliases...)
	}
	slices.Sort(names)
	return slices.DeleteFunc(slices.Compact(names), func(name string) bool { return !strings.HasPrefix(name, "NCCL_") })
}

// NCCLVariable returns the text that one of those has in the environment or a conf file, or else its setting's default.
func NCCLVariable(name string) string {
	at := slices.IndexFunc(settings, func(s setting) bool { return slices.Contains(s.aliases, name) })
	if at < 0 {
		return ""
	}
	if v, found := Examine(usersOwn(Environ())).Find(withTwin(name)...); found {
		return v.Value
	}
	return settings[at].initial
}
