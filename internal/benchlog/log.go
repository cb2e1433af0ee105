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
	startLine   = regexp.MustCompile(`(?i)(?:nThread \d+ nGpus \d+|(\w+) ranks (\d+)) minBytes \d`)
	nameLine    = regexp.MustCompile(`(?i)Collective test (starting|concluded): *(\w+)`)
	deviceLine  = regexp.MustCompile(`(?i)\bRank +(\d+) +(?:Group +\d+ +)?Pid +\d+(?: +on +(\S+))?(?: +device +\d+(?: +\[[^\]]*\])?)? *(.*)`)
	headerLine  = regexp.MustCompile(`(?i)\bsize\s+count\s+type\s.*\b(?:cpu)?time\s+algbw`)
	forcedLine  = regexp.MustCompile(`\bNCCL_(ALGO|PROTO)(?:=| set by environment to )["']?([^\s"']+)`)
	boundsLine  = regexp.MustCompile(`(?i)Out of bounds values *: *(\d+)`)
	debugText   = regexp.MustCompile(`[A-Za-z][\w.-]*:\d+:\d+ \[\d+\] .*NCCL [A-Z]+.*`)
	colourCodes = regexp.MustCompile("\x1b\\[[0-9;]*m")
)

// A logReader gathers runs line by line.
type logReader struct {
	path string
	runs []Run

	run     Run // the one being read
	rows    []printedRow
	hosts   map[string]bool
	columns []string // the header's names from the first time on
	forced  map[string]string
}

func parseLog(path, text string) ([]Run, error) {
	r := logReader{path: path, run: Run{Collective: Unknown}, hosts: map[string]bool{}, forced: map[string]string{}}
	torn, tornAt := "", 0 // the start of a row that NCCL's own log interrupted
	for number, line := range textfile.Lines(colourCodes.ReplaceAllString(text, "")) {
		r.readHeading(line)
		debug := debugText.FindStringIndex(line)
		if debug != nil {
			line = line[:debug[0]]
		}
		if rest := rowRest.FindString(line); torn != "" && rest != "" && !rowStart.MatchString(line) {
			line, number, torn = torn+" "+rest, tornAt, ""
		}
		if !rowStart.MatchString(line) {
			continue
		}
		if torn != "" {
			break
		}
		switch row, err := parseRow(line, r.columns); {
		case err != nil && debug != nil:
			torn, tornAt = line, number
		case err != nil:
			r.finish()
			return r.runs, textfile.Errorf(path, number, "%w", err)
		case row.Bytes > 0:
			row.Line = number
			r.add(row)
		}
	}
	if r.finish(); torn != "" {
		return r.runs, textfile.Errorf(path, tornAt, "%w", errShortRow)
	}
	return r.runs, nil
}

// readHeading takes what a line says about a run. After rows, most such lines start the next run.
func (r *logReader) readHeading(line string) {
	if m := nameLine.FindStringSubmatch(line); m != nil {
		if strings.EqualFold(m[1], "starting") {
			r.finish()
		} else if len(r.rows) == 0 {
			return
		}
		r.run.Collective = collectiveIn(m[2])
	} else if m := startLine.FindStringSubmatch(line); m != nil {
		if r.finish(); m[1] != "" {
			r.run.Shoal, r.run.Collective = true, collectiveIn(m[1])
			r.run.Ranks, _ = strconv.Atoi(m[2])
		}
	} else if m := deviceLine.FindStringSubmatch(line); m != nil {
		r.finish()
		if rank, err := strconv.ParseInt(m[1], 10, 32); err == nil {
			r.run.Ranks, r.run.Device = max(r.run.Ranks, int(rank)+1), m[3]
		}
		if m[2] != "" {
			r.hosts[m[2]] = true
		}
	} else if m := boundsLine.FindStringSubmatch(line); m != nil {
		// Old versions print an error in each row, and count wrong elements only here.
		if wrong, _ := strconv.Atoi(m[1]); len(r.rows) > 0 && !slices.ContainsFunc(r.rows, func(row printedRow) bool { return row.Wrong > 0 }) {
			r.rows[len(r.rows)-1].Wrong = wrong
		}
	} else if at := headerLine.FindStringIndex(line); at != nil {
		r.finish()
		r.columns = timingColumns(line[at[0]:])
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
	r.rows = append(r.rows, row)
}

// finish ends the run being read, if it has rows.
func (r *logReader) finish() {
	if len(r.rows) == 0 {
		return
	}
	run := r.run
	run.Path, run.Line, run.Hosts = r.path, r.rows[0].Line, len(r.hosts)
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
	r.run, r.rows, r.hosts, r.forced = Run{Collective: Unknown}, nil, map[string]bool{}, map[string]string{}
}
