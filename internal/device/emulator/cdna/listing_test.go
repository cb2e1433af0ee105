package cdna

import (
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/engine/gpu/kernels"
)

// ordering is how an architecture spells what the protocols rely on.
type ordering struct {
	// A release writes the caches back, and an acquire invalidates them.
	writeBack, invalidate string
	// These end a load or a store that has system scope.
	loadScope, storeScope string
}

var (
	cdna2 = ordering{"buffer_wbl2", "buffer_invl2\nbuffer_wbinvl1_vol", " glc", ""}
	cdna3 = ordering{"buffer_wbl2 sc0 sc1", "buffer_inv sc0 sc1", " sc0 sc1", " sc0 sc1"}
)

// What the hot kernels do: move bulk data between fences, poll flags in the data, or poll whole lines.
var (
	bulkKernels    = []string{"plan_simple", "exchange", "two_shot_hosts", "few_transfers", "many_transfers"}
	flaggedKernels = []string{"plan_ll", "inline_one_shot", "inline_two_shot", "inline_exchange"}
	lineKernels    = []string{"plan_ll128"}
)

// A kernel that is renamed would otherwise lose its checks in silence.
func TestCheckedKernelsExist(t *testing.T) {
	for _, kernel := range slices.Concat(bulkKernels, flaggedKernels, lineKernels) {
		if !slices.ContainsFunc(kernels.EveryModule(), func(m driver.Module) bool { return slices.Contains(m.Kernels, kernel) }) {
			t.Errorf("no module has the kernel %s", kernel)
		}
	}
}

func TestKernelsCompileForCDNA(t *testing.T) {
	needROCm(t)
	for _, c := range []struct {
		target   string
		ordering ordering
		// The three sums differ only in their arithmetic, so one target compiles them all.
		leftOut []string
	}{
		{"gfx90a", cdna2, []string{"SHOAL_MATH=Float32Sum", "SHOAL_MATH=BFloat16Sum"}},
		{"gfx942", cdna3, nil},
		{"gfx950", cdna3, []string{"SHOAL_MATH=Float32Sum", "SHOAL_MATH=Float16Sum"}},
	} {
		t.Run(c.target, func(t *testing.T) {
			t.Parallel()
			for _, module := range kernels.EveryModule() {
				if slices.Contains(c.leftOut, strings.Join(module.Defines, " ")) {
					continue
				}
				t.Run(module.Main+"/"+strings.Join(module.Defines, " "), func(t *testing.T) {
					object, err := Compile(module, c.target)
					check(t, err)
					checkResources(t, c.target, module, object.Notes)
					for _, kernel := range module.Kernels {
						c.ordering.checkInstructions(t, kernel, listingOf(object.Listing, kernel), leastInFlight(c.target, module, kernel))
					}
					_, err = (&Loader{Architecture: c.target}).Load(module)
					check(t, err)
				})
			}
		})
	}
}

// stack is what a kernel may keep in memory: bytes for each thread, and registers among them.
type stack struct{ bytes, spills int }

// allowedStack is the most that the compilers of the tests need.
func allowedStack(target string, module driver.Module, kernel string) stack {
	switch {
	case kernel == "coded_plan": // its interpreter's counters wait there while the codec has the registers
		return stack{80, 16}
	case kernel == "two_shot_rows" && target == "gfx950" && slices.Contains(module.Defines, "SHOAL_MATH=BFloat16Sum"):
		return stack{32, 8}
	// The rest call functions that make calls themselves.
	case slices.Contains(module.Defines, "SHOAL_MATH=AnyMath"):
		return stack{bytes: 32}
	case module.Main == "experts.cu", module.Main == "group.cu", kernel == "apply_bias" && target == "gfx90a":
		return stack{bytes: 16}
	}
	return stack{}
}

// leastInFlight is a whole tile's loads, except where the compiler of the tests puts a needless wait among them.
func leastInFlight(target string, module driver.Module, kernel string) int {
	if kernel == "exchange" && target == "gfx950" && slices.Contains(module.Defines, "SHOAL_MATH=AnyMath") {
		return 5
	}
	return 8
}

var resourceNote = regexp.MustCompile(`(?m)^ +(?:- )?\.(\w+): +(\S+)$`)

func checkResources(t *testing.T, target string, module driver.Module, notes string) {
	byKernel := map[string]map[string]string{}
	for record := range strings.SplitSeq(notes, "\n  - ") {
		fields := map[string]string{}
		for _, match := range resourceNote.FindAllStringSubmatch(record, -1) {
			fields[match[1]] = match[2]
		}
		byKernel[strings.TrimSuffix(fields["symbol"], ".kd")] = fields
	}
	for _, kernel := range module.Kernels {
		// Two blocks must fit a compute unit, which has 64 KiB of shared memory, and 512 registers for four lanes.
		limits, allowed := map[string]int{"group_segment_fixed_size": 32 << 10, "vgpr_count": 128}, allowedStack(target, module, kernel)
		limits["private_segment_fixed_size"], limits["vgpr_spill_count"] = allowed.bytes, allowed.spills
		fields := byKernel[kernel]
		for field, limit := range limits {
			if value, err := strconv.Atoi(fields[field]); err != nil || value > limit {
				t.Errorf("%s: %s is %q, and the limit is %d", kernel, field, fields[field], limit)
			}
		}
		if fields["wavefront_size"] != strconv.Itoa(driver.AMD.Lanes()) || fields["uses_dynamic_stack"] != "false" {
			t.Errorf("%s needs 64 lanes and a stack of known size: %v", kernel, fields)
		}
	}
}

func listingOf(listing, function string) string {
	_, body, _ := strings.Cut(listing, "<"+function+">:\n")
	body, _, _ = strings.Cut(body, ">:\n")
	return body
}

// instructionsOf returns a listing's instructions, one to a line.
func instructionsOf(body string) string {
	var instructions strings.Builder
	for line := range strings.Lines(body) {
		instruction, _, _ := strings.Cut(line, "//")
		instructions.WriteString(strings.TrimSpace(instruction) + "\n")
	}
	return instructions.String()
}

func (o ordering) checkInstructions(t *testing.T, kernel, listing string, leastLoads int) {
	instructions := instructionsOf(listing)
	expect := func(what, pattern string) {
		if !regexp.MustCompile("(?m)^" + pattern + "$").MatchString(instructions) {
			t.Errorf("%s has no %s: %q", kernel, what, pattern)
		}
	}
	const streaming = " (nt|glc slc)"
	switch {
	case slices.Contains(bulkKernels, kernel):
		expect("bulk load of 16 bytes", "global_load_dwordx4 .*"+streaming)
		expect("bulk store of 16 bytes", "global_store_dwordx4 .*"+streaming)
		if loads := mostInFlight(listing); loads < leastLoads {
			t.Errorf("%s waits for its loads after %d", kernel, loads)
		}
		expect("release before a flag", o.writeBack+`\n(.*\n){0,4}s_waitcnt vmcnt\(0\).*\n(.*\n){0,40}global_store_dwordx2 .*`+o.storeScope)
		expect("acquire", o.invalidate)
		if regexp.MustCompile("global_load_dwordx2 .*" + o.loadScope + `\ns_waitcnt .*\n` + o.invalidate).MatchString(instructions) {
			t.Errorf("%s invalidates the caches in every turn of a wait", kernel)
		}
		expect("barrier that follows the block's stores", `s_waitcnt vmcnt\(0\).*\n(s_waitcnt .*\n)*s_barrier`)
	case slices.Contains(flaggedKernels, kernel):
		expect("flagged load", "global_load_dwordx2 .* offset:8"+o.loadScope)
		expect("flagged store of 16 bytes", "global_store_dwordx4 .* off"+o.storeScope+"\ns_nop 1")
	case slices.Contains(lineKernels, kernel):
		expect("load of lines", "global_load_dwordx4 .*"+o.loadScope)
		expect("store of lines", "global_store_dwordx4 .* off"+o.storeScope+"\ns_nop 1")
	}
}

var listedInstruction = regexp.MustCompile(`(?m)^\s*(\w+) *(.*?) *// ([0-9A-F]+):`)

// mostInFlight returns the most 16-byte loads on a path that does not wait for memory. It follows branches, because
// the compiler may move a load that has a condition out of line.
func mostInFlight(listing string) (most int) {
	instructions := listedInstruction.FindAllStringSubmatch(listing, -1)
	addresses := make([]int64, len(instructions))
	for i, match := range instructions {
		addresses[i], _ = strconv.ParseInt(match[3], 16, 64)
	}
	loads, seen := make([]int, len(instructions)+1), make([]bool, len(instructions))
	var loadsFrom func(i int) int
	loadsFrom = func(i int) int {
		if i == len(instructions) || seen[i] { // a loop counts once
			return loads[i]
		}
		seen[i] = true
		name, operands, count := instructions[i][1], instructions[i][2], 0
		if strings.Contains(operands, "vmcnt") || name == "s_endpgm" {
			return 0
		}
		if name != "s_branch" {
			count = loadsFrom(i + 1)
		}
		if name == "s_branch" || strings.HasPrefix(name, "s_cbranch_") {
			words, _ := strconv.Atoi(operands) // from the next instruction
			target, _ := slices.BinarySearch(addresses, addresses[i]+4+4*int64(int16(words)))
			count = max(count, loadsFrom(target))
		} else if name == "global_load_dwordx4" {
			count++
		}
		loads[i] = count
		return count
	}
	for i := range instructions {
		most = max(most, loadsFrom(i))
	}
	return most
}

func TestLoadsAreCountedAlongBranches(t *testing.T) {
	const listing = `
	global_load_dwordx4 v[0:3], v[8:9], off // 1000: 0
	s_cbranch_execnz 4                      // 1008: 0
	s_waitcnt vmcnt(0)                      // 100C: 0
	global_load_dwordx4 v[0:3], v[8:9], off // 1010: 0
	s_endpgm                                // 1018: 0
	global_load_dwordx4 v[4:7], v[8:9], off // 101C: 0
	s_branch 65529                          // 1024: 0`
	if loads := mostInFlight(listing); loads != 2 {
		t.Errorf("counted %d loads, want 2", loads)
	}
}
