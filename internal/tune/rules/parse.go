package rules

import (
	"fmt"
	"math"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/textfile"
)

// MaxFileBytes is the limit of a rule file.
const MaxFileBytes = 1 << 20

const (
	version       = 1
	requiredCells = 8
	layout        = "collective,minBytes,maxBytes,algorithm,protocol,channels,nodes,ranks[,pipeOps[,regBuff]]"
)

var (
	// directive is a comment to every other reader of these files.
	directive = regexp.MustCompile(`(?i)^"?#\s*shoal-rules\s+(\d+)\b([^,;"]*)`)
	// headings holds what the name of each column contains, however a header spells it.
	headings = []string{"coll", "min", "max", "algo", "proto", "chan", "node", "rank", "pipe", "reg"}
)

// Read returns the rules of a file in their order, or an error that gives the file and the line.
func Read(path string) ([]Rule, error) {
	text, err := textfile.Read(path, MaxFileBytes)
	if err != nil {
		return nil, err
	}
	return Parse(path, text)
}

// Parse is Read for text that textfile has decoded.
func Parse(path, text string) (rules []Rule, err error) {
	var device Device
	var untitled error // lines that are no rules pass for a title if a header follows them
	for number, line := range textfile.Lines(text) {
		cells, err := textfile.Cells(line)
		switch m := directive.FindStringSubmatch(line); {
		case m != nil:
			device, err = parseDirective(m[1], strings.Fields(strings.ToLower(m[2])))
		case err != nil || len(cells) == 0:
		case len(cells) > 1 && isHeading(cells[0]) && isHeading(cells[1]):
			err, untitled = checkHeader(cells), nil
		default:
			var rule Rule
			rule, err = parseRule(cells)
			if rule.Device, rule.Line = device, number; err == nil {
				rules = append(rules, rule)
			} else if len(rules) == 0 && len(cells) <= 2 {
				if untitled == nil {
					untitled = textfile.Errorf(path, number, "%w", err)
				}
				continue
			}
		}
		if untitled != nil && (err != nil || len(rules) > 0) {
			break
		}
		if err != nil {
			return nil, textfile.Errorf(path, number, "%w", err)
		}
	}
	if untitled != nil {
		return nil, untitled
	}
	return rules, nil
}

func parseDirective(number string, words []string) (device Device, err error) {
	if number != strconv.Itoa(version) {
		return "", fmt.Errorf("these rules are of version %.20s, and this Shoal reads version %d: upgrade it, "+
			"or run shoal tune again", number, version)
	}
	for _, word := range words {
		if word != "device=cpu" && word != "device=gpu" || device != "" {
			return "", fmt.Errorf("%.40q is out of place: write device=cpu, device=gpu, or nothing for both", word)
		}
		device = Device(strings.TrimPrefix(word, "device="))
	}
	return device, nil
}

func isHeading(cell string) bool {
	return slices.ContainsFunc(headings, func(heading string) bool { return strings.Contains(bare(cell), heading) })
}

// checkHeader refuses another order of columns, which NCCL's and RCCL's readers would get wrong.
func checkHeader(cells []string) error {
	for i, cell := range cells {
		if i >= len(headings) || !strings.Contains(bare(cell), headings[i]) {
			return fmt.Errorf("column %d is %.40q: put the columns in the order %s", i+1, cell, layout)
		}
	}
	return nil
}

func parseRule(cells []string) (r Rule, err error) {
	if len(cells) < requiredCells || len(cells) > len(headings) {
		return r, fmt.Errorf("a rule has 8 to 10 fields, not %d: write %s, or start a comment with #", len(cells), layout)
	}
	if i := slices.Index(cells, ""); i >= 0 {
		return r, fmt.Errorf("field %d is empty: give a value, or -1 for any", i+1)
	}
	cells = append(cells, "-1", "-1")
	for _, err := range []error{
		parseCell(&r.Collective, cells[0], parseCollective),
		parseCell(&r.MinBytes, cells[1], textfile.ParseSize),
		parseCell(&r.MaxBytes, cells[2], parseMaxBytes),
		parseCell(&r.Algorithm, cells[3], ParseAlgorithm),
		parseCell(&r.Protocol, cells[4], plan.ParseProtocol),
		parseCell(&r.Channels, cells[5], number("channels", 0, math.MaxInt32)),
		parseCell(&r.Nodes, cells[6], number("nodes", 1, math.MaxInt32)),
		parseCell(&r.Ranks, cells[7], number("ranks", 1, math.MaxInt32)),
		parseCell(&r.PipeOps, cells[8], number("pipeOps", 0, math.MaxInt32)),
		parseCell(&r.Registered, cells[9], number("regBuff", 0, 1)),
	} {
		if err != nil {
			return r, err
		}
	}
	if r.MinBytes > r.MaxBytes {
		return r, fmt.Errorf("minBytes (%d) is above maxBytes (%d): swap them", r.MinBytes, r.MaxBytes)
	}
	return r, nil
}

func parseCell[T any](value *T, text string, parse func(string) (T, error)) (err error) {
	*value, err = parse(text)
	return err
}

func parseCollective(name string) (plan.Collective, error) {
	c, err := plan.ParseCollective(bare(name))
	if err != nil || c >= plan.Barrier {
		return 0, fmt.Errorf("unknown collective %.40q: use allreduce, allgather, reducescatter, broadcast, reduce, "+
			"alltoall, gather or scatter", name)
	}
	return c, nil
}

func parseMaxBytes(text string) (int, error) {
	// C's largest size_t is a common way to write "no limit".
	if large, err := strconv.ParseUint(text, 10, 64); withoutDecimals(text) == "-1" || err == nil && large >= Unlimited {
		return Unlimited, nil
	}
	return textfile.ParseSize(text)
}

// withoutDecimals undoes what a spreadsheet or a data frame does to a whole number.
func withoutDecimals(text string) string {
	return strings.TrimSuffix(strings.TrimSuffix(text, ".00"), ".0")
}

func number(name string, least, most int) func(string) (int, error) {
	return func(text string) (int, error) {
		n, err := strconv.Atoi(withoutDecimals(text))
		switch {
		case err == nil && (n == Any || n >= least && n <= most):
			return n, nil
		case most == 1:
			return 0, fmt.Errorf("%s is %.40q: write 0, 1, or -1 for any", name, text)
		}
		return 0, fmt.Errorf("%s is %.40q: write a whole number from %d up, or -1 for any", name, text, least)
	}
}
