package main

// #include <stdlib.h>
// #include "tuner.h"
import "C"

import (
	"slices"
	"strings"
	"unsafe"

	"github.com/shoal/shoal/internal/config"
	"github.com/shoal/shoal/internal/topo"
	"github.com/shoal/shoal/internal/tune/rules"
)

//export shoal_go_load_tuner_rules
func shoal_go_load_tuner_rules(ranks, nodes C.size_t, sysfs *C.char, out *C.shoal_tuner_rules, e *C.shoal_error) C.int {
	*out = C.shoal_tuner_rules{}
	source, all, err := findRules(C.GoString(sysfs))
	if err != nil || source == "" {
		return report(err, e)
	}
	out.source = C.CString(source)
	out.list = (*C.shoal_tuner_rule)(C.malloc(C.size_t(len(all)) * C.sizeof_shoal_tuner_rule))
	list := unsafe.Slice(out.list, len(all))
	for _, rule := range all {
		switch collective := slices.Index(rules.NCCLCollectives, rule.Collective); {
		case !rule.Serves(rules.GPU, int(nodes), int(ranks)):
		case collective < 0 || rule.Entries() == 0:
			out.foreign++
		default:
			list[out.count] = C.shoal_tuner_rule{
				min_bytes: C.size_t(rule.MinBytes), max_bytes: C.size_t(rule.MaxBytes), collective: C.int(collective),
				pipe_ops: C.int(rule.PipeOps), registered: C.int(rule.Registered),
				entries: C.uint32_t(rule.Entries()), channels: C.int(rule.Channels), line: C.int(rule.Line),
			}
			out.count++
		}
	}
	return C.SHOAL_OK
}

func findRules(sysfs string) (source string, all []rules.Rule, err error) {
	// The other variables are meant for the real NCCL, which takes values that Shoal would refuse.
	cfg, err := config.LoadFrom(func(name string) (string, bool) {
		if !strings.HasSuffix(name, "_TUNER_CONFIG_FILE") {
			return "", false
		}
		variable := C.CString(name)
		defer C.free(unsafe.Pointer(variable))
		return C.GoString(C.getenv(variable)), true
	})
	switch {
	case err != nil:
	case cfg.TunerFile != "":
		source = cfg.TunerFile
		all, err = rules.Read(source)
	case topo.InCPX(sysfs):
		source = "built-in CPX rules"
		all, err = rules.Parse(source, rules.CPX)
	}
	return source, all, err
}
