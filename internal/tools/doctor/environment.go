package doctor

import (
	"cmp"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/shoal/shoal/internal/config"
	"github.com/shoal/shoal/internal/topo"
	"github.com/shoal/shoal/internal/tune/rules"
)

// items splits a variable of the environment. It ignores conf files, which the GPU's runtime never reads.
func (e *examination) items(name, separators string) []string {
	v, _ := e.settings.Find(name)
	if v.Origin != "" {
		return nil
	}
	return strings.FieldsFunc(v.Value, func(r rune) bool { return strings.ContainsRune(separators, r) })
}

func (e *examination) checkVisibleDevices() {
	const check = "visible-devices"
	hip, cuda, rocr := e.items("HIP_VISIBLE_DEVICES", ", "), e.items("CUDA_VISIBLE_DEVICES", ", "), e.items("ROCR_VISIBLE_DEVICES", ", ")
	if len(hip) > 0 && len(cuda) > 0 && !slices.Equal(hip, cuda) {
		e.Add(Problem, check,
			fmt.Sprintf("HIP_VISIBLE_DEVICES=%s and CUDA_VISIBLE_DEVICES=%s disagree: HIP follows the first, and frameworks "+
				"and schedulers often read the second", strings.Join(hip, ","), strings.Join(cuda, ",")),
			"unset one of them, or give both the same list")
	}
	name, list := "CUDA_VISIBLE_DEVICES", cuda
	count, among, fix := len(e.found.GPUs), "this machine has", "count the GPUs from 0"
	if e.found.Vendor() != topo.NVIDIA {
		if len(hip) > 0 {
			name, list = "HIP_VISIBLE_DEVICES", hip
		}
		if len(rocr) > 0 {
			count, among, fix = len(rocr), "ROCR_VISIBLE_DEVICES leaves", "unset one of them: "+name+" counts from 0 among the GPUs that are left"
		}
	}
	for _, entry := range list {
		if ordinal, err := strconv.Atoi(entry); err == nil && count > 0 && ordinal >= count {
			e.Add(Problem, check, fmt.Sprintf("%s names GPU %d, but %s only %d", name, ordinal, among, count), fix)
			return
		}
	}
}

var rocmTarget = regexp.MustCompile(`^gfx[0-9a-f]+(-\d+)?(-generic)?$`)

func (e *examination) checkROCmArch() {
	var built, needed []string
	for _, entry := range e.items("PYTORCH_ROCM_ARCH", "; ") {
		target, _, _ := strings.Cut(entry, ":")
		built = append(built, target)
	}
	for _, g := range e.found.GPUs {
		if strings.HasPrefix(g.Arch, "gfx") && !slices.Contains(needed, g.Arch) {
			needed = append(needed, g.Arch)
		}
	}
	given := "PYTORCH_ROCM_ARCH=" + strings.Join(built, ";")
	fix := fmt.Sprintf("set PYTORCH_ROCM_ARCH='%s', and build PyTorch and its extensions again", cmp.Or(strings.Join(needed, ";"), "gfx942;gfx950"))
	if i := slices.IndexFunc(built, func(target string) bool { return !rocmTarget.MatchString(target) }); i >= 0 {
		e.Add(Problem, "rocm-arch", fmt.Sprintf("%s has %q, which is not a target such as gfx942", given, built[i]), fix)
		return
	}
	missing := slices.DeleteFunc(needed, func(arch string) bool {
		return slices.ContainsFunc(built, func(target string) bool { return runsOn(target, arch) })
	})
	if built != nil && len(missing) > 0 {
		e.Add(Problem, "rocm-arch", fmt.Sprintf("%s lacks this machine's %s, so what is built has no kernels for its GPUs", given, some(missing)), fix)
	}
}

// runsOn reports whether code for a target, which may be a generic one, runs on a GPU of that architecture.
func runsOn(target, arch string) bool {
	switch target {
	case "gfx9-4-generic":
		return arch == "gfx942" || arch == "gfx950"
	case "gfx9-generic":
		return slices.Contains([]string{"gfx900", "gfx902", "gfx904", "gfx906", "gfx909", "gfx90c"}, arch)
	}
	family, generic := strings.CutSuffix(target, "-generic")
	return target == arch || generic && strings.HasPrefix(arch, strings.ReplaceAll(family, "-", ""))
}

func (e *examination) checkFineGrain() {
	if e.found.Vendor() != topo.AMD || e.settings.Config.P2PDisable || slices.Equal(e.items("HSA_FORCE_FINE_GRAIN_PCIE", " "), []string{"1"}) {
		return
	}
	f := fabricOf(e.found)
	for b, domain := range f.domain {
		// Only the driver tells of links, and a processor's own graphics is no peer.
		if domain != f.domain[0] && f.archs[0] != "" && f.archs[0] == f.archs[b] {
			e.Add(Problem, "fine-grain",
				fmt.Sprintf("only PCIe joins GPUs such as %s and %s, and peer access over it needs HSA_FORCE_FINE_GRAIN_PCIE=1, "+
					"which is not set", f.names[0], f.names[b]),
				"export HSA_FORCE_FINE_GRAIN_PCIE=1, and enable large BARs in the firmware")
			return
		}
	}
}

func (e *examination) checkVariables() {
	for _, problem := range e.settings.Problems {
		if bad, ok := errors.AsType[*config.ValueError](problem); ok {
			e.Add(Problem, "bad-value", fmt.Sprintf("%v stops every job", bad.Variable), bad.Remedy.Error())
		}
	}
	if path := e.settings.Config.TunerFile; path != "" {
		if _, err := rules.Read(path); err != nil {
			e.Add(Problem, "bad-value", fmt.Sprint("the tuner's rules cannot be used: ", err),
				"correct the file, or unset "+e.settings.Config.Spelling("SHOAL_TUNER_CONFIG_FILE"))
		}
	}
	for _, remark := range e.settings.Remarks {
		switch remark.Kind {
		case config.Misspelt:
			e.Add(Problem, "misspelt", remark.Text, remark.Fix)
		case config.Ignored:
			e.Add(Problem, "bad-value", remark.Text, remark.Fix)
		case config.NoEffect:
			e.Add(Note, "no-effect", remark.Text, cmp.Or(remark.Fix, "remove it, unless other libraries need it"))
		}
	}
}
