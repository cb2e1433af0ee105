package benchlog

import (
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/textfile"
)

// No pattern is tied to the start of a line, so whatever a launcher puts there does no harm.
var (
	startLine   = heading{"minbytes", regexp.MustCompile(`(?i)(?:nThread \d+ nGpus \d+|(\w+) ranks (\d+)) minBytes \d`)}
	nameLine    = heading{"collective test", regexp.MustCompile(`(?i)Collective test (starting|concluded): *(\w+)`)}
	deviceLine  = heading{"pid ", regexp.MustCompile(`(?i)\bRank +(\d+) +(?:Group +(\d+) +)?Pid +\d+(?: +on +(\S+))?(?: +device +(\d+)(?: +\[([^\]]*)\])?)? *(.*)`)}
	headerLine  = heading{"algbw", regexp.MustCompile(`(?i)\bsize\s+count\s+type\s.*\b(?:cpu)?time\s+algbw.*`)}
	forcedLine  = regexp.MustCompile(`\bNCCL_(ALGO|PROTO)(?:=| set by environment to )["']?([^\s"']+)`)
	boundsLine  = heading{"out of bounds", regexp.MustCompile(`(?i)Out of bounds values *: *(\d+)`)}
	debugText   = regexp.MustCompile(`[A-Za-z][\w.-]*:\d+:\d+ \[\d+\] .*NCCL [A-Z]+.*`)
	colourCodes = regexp.MustCompile("\x1b\\[[0-9;]*m")
)

// A heading has a word in lower case that every match holds. Looking for it first makes a long log many times quicker.
type heading struct {
	word    string
	pattern *regexp.Regexp
}

func (h heading) find(line, lower string) []string {
	if !strings.Contains(lower, h.word) {
		return nil
	}
	return h.pattern.FindStringSubmatch(line)
}

// WithoutColours drops a terminal's colour codes.
func WithoutColours(line string) string {
	if !strings.Contains(line, "\x1b") {
		return line
	}
	return colourCodes.ReplaceAllString(line, "")
}

// A logReader gathers runs line by line.
type logReader struct {
	path    string
	runs    []Run
	timings int // in all runs

	run     Run // the one being read
	rows    []printedRow
	setup   setup
	columns []string // the header's names from the first time on
	forced  map[string]string

	torn   string // the start of a row that NCCL's own log interrupted
	tornAt int
}

func (r *logReader) take(number int, line string) error {
	line = strings.TrimSpace(WithoutColours(line))
	lower := strings.ToLower(line)
	if r.readHeading(line, lower); len(r.setup.groupOf)+len(r.setup.rankOn) > 4*maxRows || len(r.setup.hosts) > maxRows {
		return textfile.Errorf(r.path, number, "a run has more than the limit of 50,000 hosts or 100,000 ranks: check that it is the right file")
	}
	if r.torn == "" && !slices.ContainsFunc(typeWords, func(word string) bool { return strings.Contains(lower, word) }) {
		return nil
	}
	debug := debugText.FindStringIndex(line)
	if debug != nil {
		line = line[:debug[0]]
	}
	if r.torn != "" {
		if rowStart.MatchString(line) {
			return r.tornError()
		}
		if rest := rowRest.FindString(line); rest != "" {
			line, number, r.torn = r.torn+" "+rest, r.tornAt, ""
		}
	}
	if !rowStart.MatchString(line) {
		return nil
	}
	switch row, err := parseRow(line, r.columns); {
	case err != nil && debug != nil && len(line) < textfile.MaxLineBytes:
		r.torn, r.tornAt = line, number
	case err != nil:
		return textfile.Errorf(r.path, number, "%w", err)
	case row.Bytes > 0 && r.timings == maxRows:
		return textfile.Errorf(r.path, number, "%w", ErrTooManyRows)
	case row.Bytes > 0:
		row.Line = number
		r.add(row)
	}
	return nil
}

func (r *logReader) tornError() error { return textfile.Errorf(r.path, r.tornAt, "%w", errShortRow) }

func (r *logReader) end() ([]Run, error) {
	if r.finish(); r.torn != "" {
		return r.runs, r.tornError()
	}
	return r.runs, nil
}

// readHeading takes what a line says about a run. After rows, most such lines start the next run.
func (r *logReader) readHeading(line, lower string) {
	if m := nameLine.find(line, lower); m != nil {
		if strings.EqualFold(m[1], "starting") {
			r.finish()
		} else if len(r.rows) == 0 {
			return
		}
		r.run.Collective = collectiveIn(m[2])
	} else if m := startLine.find(line, lower); m != nil {
		if r.finish(); m[1] != "" {
			r.run.Shoal, r.run.Collective = true, collectiveIn(m[1])
			r.run.Ranks, _ = strconv.Atoi(m[2])
		}
	} else if m := deviceLine.find(line, lower); m != nil {
		r.finish()
		if rank, err := strconv.ParseInt(m[1], 10, 32); err == nil {
			r.run.Ranks, r.run.Device = max(r.run.Ranks, int(rank)+1), textfile.Keep(m[6])
			r.setup.addRank(int(rank), m[2], m[3], m[4], m[5])
		}
	} else if m := boundsLine.find(line, lower); m != nil {
		// Old versions print an error in each row, and count wrong elements only here.
		if wrong, _ := strconv.Atoi(m[1]); len(r.rows) > 0 && !slices.ContainsFunc(r.rows, func(row printedRow) bool { return row.Wrong > 0 }) {
			r.rows[len(r.rows)-1].Wrong = wrong
		}
	} else if m := headerLine.find(line, lower); m != nil {
		r.finish()
		r.columns = timingColumns(m[0])
	}
	if r.run.readConditions(line, lower); !strings.Contains(line, "NCCL_") {
		return
	}
	for _, m := range forcedLine.FindAllStringSubmatch(line, -1) {
		if value := strings.ToLower(m[2]); r.forced[m[1]] != value {
			r.finish()
			r.forced[m[1]] = value
		}
	}
}

func (r *logReader) add(row printedRow) {
	if row.Algorithm == "" {
		row.Algorithm, row.Protocol = r.forced["ALGO"], r.forced["PROTO"]
	}
	for _, word := range []*string{&row.Type, &row.Algorithm, &row.Protocol, &row.reduction} {
		*word = textfile.Keep(*word)
	}
	r.rows, r.timings = append(r.rows, row), r.timings+1
}

// finish ends the run being read, if it has rows.
func (r *logReader) finish() {
	if len(r.rows) == 0 {
		return
	}
	run := r.run
	run.Path, run.Line = r.path, r.rows[0].Line
	r.setup.describe(&run)
	largest := r.rows[0]
	for _, row := range r.rows {
		run.Rows = append(run.Rows, row.Row)
		if row.algBW > largest.algBW {
			largest = row
		}
	}
	if run.Collective == Unknown {
		run.Collective = largest.impliedCollective(r.path)
	}
	if run.Ranks == 0 && run.Collective != Unknown {
		run.Ranks = largest.impliedRanks(run.Collective == plan.AllReduce)
	}
	r.runs = append(r.runs, run)
	r.reset()
}

func (r *logReader) reset() {
	r.run, r.rows, r.setup, r.forced = Run{Collective: Unknown}, nil, newSetup(), map[string]string{}
}
