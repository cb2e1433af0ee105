// Package version has Shoal's version. The file VERSION is its one source, for the wheel and the archive too.
package version

import (
	_ "embed"
	"strings"
)

//go:embed VERSION
var file string

// Number is the version, such as 1.2.3.
var Number = strings.TrimSpace(file)
