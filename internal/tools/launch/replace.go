package launch

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// Replace returns the variables under which Python programs get Shoal for the named backends. The start-up hook
// that does it lists the names, and is in the Python package that the executable belongs to.
func Replace(executable string, backends []string) ([]string, error) {
	executable, err := filepath.EvalSymlinks(executable)
	if err != nil {
		return nil, err
	}
	hook := findHook(filepath.Dir(executable))
	if hook == "" {
		return nil, fmt.Errorf("--%s needs Shoal's Python package, which %s is not part of: install it with pip, "+
			"and use python -m shoal run", backends[0], executable)
	}
	if strings.Contains(hook, ":") {
		return nil, fmt.Errorf("PYTHONPATH cannot name %q: move Shoal to a path without colons", hook)
	}
	return []string{prepend("PYTHONPATH", ":", hook), prepend("SHOAL_REPLACE", ",", backends...)}, nil
}

func findHook(bin string) string {
	for _, pkg := range []string{"..", "../../python/shoal"} { // installed, or in a checkout
		hook := filepath.Join(bin, pkg, "_startup")
		if _, err := os.Stat(filepath.Join(hook, "sitecustomize.py")); err == nil {
			return hook
		}
	}
	return ""
}

// prepend returns the assignment that puts items at the front of a list in the environment, once each.
func prepend(variable, separator string, items ...string) string {
	var earlier []string
	if value := os.Getenv(variable); value != "" {
		earlier = slices.DeleteFunc(strings.Split(value, separator), func(item string) bool { return slices.Contains(items, item) })
	}
	return variable + "=" + strings.Join(slices.Concat(items, earlier), separator)
}
