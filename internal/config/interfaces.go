package config

import (
	"errors"
	"slices"
	"strings"
)

// InterfaceFilter selects network interfaces by name. The zero value selects all.
type InterfaceFilter struct {
	names          []string
	exclude, exact bool
}

// ParseInterfaceFilter reads NCCL_SOCKET_IFNAME's syntax: a list of prefixes, after an optional ^ that
// excludes them and an optional = that makes them whole names. The empty text selects all.
func ParseInterfaceFilter(text string) (InterfaceFilter, error) {
	var f InterfaceFilter
	if text == "" {
		return f, nil
	}
	list, exclude := strings.CutPrefix(text, "^")
	list, exact := strings.CutPrefix(list, "=")
	marks := strings.TrimSuffix(text, list)
	f = InterfaceFilter{splitList(list, ","), exclude, exact}
	for i, name := range f.names {
		if i > 0 && name != marks { // people write ^lo,^docker
			f.names[i] = strings.TrimPrefix(name, marks)
		}
	}
	if len(f.names) == 0 || strings.ContainsAny(strings.Join(f.names, ""), "^=") {
		return InterfaceFilter{}, errors.New(
			"write prefixes (eth,ib), whole names (=eth0,eth1) or exclusions (^docker,lo or ^=eth0); " +
				"^ and = come once, at the start")
	}
	return f, nil
}

// Selects reports whether the named interface may be used.
func (f InterfaceFilter) Selects(name string) bool {
	listed := slices.ContainsFunc(f.names, func(pattern string) bool {
		return name == pattern || !f.exact && strings.HasPrefix(name, pattern)
	})
	return len(f.names) == 0 || listed != f.exclude
}

// splitList drops the spaces around items, and empty items.
func splitList(text, separator string) []string {
	var items []string
	for item := range strings.SplitSeq(text, separator) {
		if item = strings.TrimSpace(item); item != "" {
			items = append(items, item)
		}
	}
	return items
}
