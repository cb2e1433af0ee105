package config

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"

	"github.com/shoal/shoal/internal/textfile"
)

const (
	confFileSetting = "SHOAL_CONF_FILE"
	maxConfBytes    = 256 << 10
)

// systemConfDir is a variable for the sake of tests.
var systemConfDir = "/etc"

// readConfFiles returns the files in the order of precedence. As with NCCL, one that cannot be read stops nothing.
func readConfFiles(environment layer) (files []layer, remarks []Remark) {
	var names []string
	named, isNamed := sources{environment.get}.find(confFileSetting, "NCCL_CONF_FILE", "RCCL_CONF_FILE")
	if home := environment["HOME"].Value; isNamed {
		names = []string{strings.TrimSpace(named.Value)}
	} else if home != "" {
		names = []string{filepath.Join(home, ".nccl.conf"), filepath.Join(home, ".rccl.conf")}
	}
	for i, name := range append(names, filepath.Join(systemConfDir, "nccl.conf"), filepath.Join(systemConfDir, "rccl.conf")) {
		text, err := textfile.Read(name, maxConfBytes)
		// A home folder may be missing, or closed to the user of a container.
		_, unseen := os.Stat(name)
		switch {
		case err == nil:
			variables, faults := parseConf(name, text)
			files, remarks = append(files, variables), append(remarks, faults...)
		case isNamed && i == 0 || unseen == nil:
			remarks = append(remarks, Remark{
				Kind: Ignored, Text: fmt.Sprint("a conf file is ignored: ", err), Fix: "make it readable, or name another in NCCL_CONF_FILE",
			})
		}
	}
	return files, remarks
}

// assignment allows what a shell would: people keep one file for both uses.
var assignment = regexp.MustCompile(`^(?:export\s+)?([A-Za-z_]\w*)\s*=\s*(?:"([^"]*)"|'([^']*)'|([^"'].*?)??)(?:\s+#.*)?$`)

// parseConf lets a later line replace an earlier one.
func parseConf(name, text string) (variables layer, faults []Remark) {
	variables = layer{}
	for number, line := range textfile.Lines(text) {
		if line[0] == '#' {
			continue
		}
		origin := fmt.Sprint(name, ":", number)
		if match := assignment.FindStringSubmatch(line); match != nil {
			value := match[2] + match[3]
			if !strings.HasPrefix(match[4], "#") {
				value += match[4]
			}
			variables[match[1]] = Variable{match[1], value, origin}
		} else { // the line is not shown, because it may hold the secret
			faults = append(faults, Remark{Kind: Ignored, Text: origin + " is ignored", Fix: "write NAME=VALUE, or start the line with #"})
		}
	}
	return variables, faults
}
