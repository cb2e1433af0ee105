package benchlog

import (
	"errors"
	"fmt"
	"math"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/reduce"
)

var (
	// Size, count and type. The reduction and the root may follow: older logs leave them out.
	rowStart = regexp.MustCompile(`(?i)(?:^|[\s:>\]|])(\d+)\s+\d+\s+(?:u?int\d*|char|half|double|b?float\w*|fp?8\w*|bf8)(?:\s|$)`)
	rowRest  = regexp.MustCompile(`\d[\d.]*\s+\d+\.\d+\s+\d+\.\d+\s.*`)
	// typeWords spares most lines the search for rowStart: each type that it takes holds one of them.
	typeWords = []string{"int", "char", "half", "double", "float", " f8", "\tf8", "fp8", "bf8"}

	usualColumns = []string{"time", "algbw", "busbw", "#wrong", "time", "algbw", "busbw", "#wrong"}
	errShortRow  = errors.New("this row is cut short: delete it, or run the benchmark again")
)

// A printedRow also keeps the columns from which a run's collective and ranks can be worked out.
type printedRow struct {
	Row
	count     int
	reduction string // empty without that column
	rooted    bool
	algBW     float64
}

func timingColumns(header string) []string {
	names := strings.Fields(strings.ReplaceAll(strings.ToLower(header), "cputime", "time"))
	return names[max(0, slices.Index(names, "time")):]
}

func parseRow(line string, columns []string) (row printedRow, err error) {
	at := rowStart.FindStringSubmatchIndex(line)
	fields := strings.Fields(strings.ToLower(line[at[2]:]))
	if row.Bytes, err = strconv.Atoi(fields[0]); err != nil {
		return row, fmt.Errorf("%.40s is too large for a size", fields[0])
	}
	row.count, _ = strconv.Atoi(fields[1])
	row.Type, fields = fields[2], fields[3:]
	if len(fields) > 0 && fields[0][0] >= 'a' && fields[0] != "n/a" {
		row.reduction, fields = fields[0], fields[1:]
	}
	// Only a root puts a bandwidth, which always has decimals, in the fourth place.
	if len(fields) > 3 && !strings.Contains(fields[0], ".") && (fields[0] == "-1" || strings.Contains(fields[3], ".")) {
		row.rooted, fields = fields[0] != "-1", fields[1:]
	}
	if len(fields) < len(usualColumns) {
		return row, errShortRow
	}
	if columns == nil {
		columns = usualColumns
	}
	return row, row.readTimings(columns, fields)
}

func (row *printedRow) readTimings(columns, fields []string) error {
	var times []float64
	for i, field := range fields[:min(len(fields), len(columns))] {
		switch name := columns[i]; {
		case field == "n/a":
		case name == "time" || name == "algbw" || name == "busbw":
			value, err := strconv.ParseFloat(field, 64)
			switch {
			case err != nil || !(value >= 0 && value < 1e15):
				return fmt.Errorf("%s is %.40q, which is not a number: delete this row", name, field)
			case name == "time":
				times = append(times, value)
			case len(times) == 1 && name == "algbw":
				row.algBW = value
			case len(times) == 1:
				row.BusBW = value
			}
			if name == "time" && i > 0 {
				row.InPlace = value
			}
		case name == "#wrong":
			if wrong, err := strconv.ParseFloat(strings.TrimSuffix(field, "*"), 64); err == nil && wrong >= 0 {
				row.Wrong += int(min(wrong, 1e15))
			}
		case name == "plan":
			row.Algorithm, row.Protocol, _ = strings.Cut(field, "/")
		case name == "algo":
			row.Algorithm = field
		case name == "proto":
			row.Protocol = field
		}
	}
	if len(times) == 0 || times[0] == 0 && row.Bytes > 0 {
		return errors.New("this row has no time: delete it")
	}
	row.Microseconds = times[0]
	return nil
}

// parts is the number of times that the row's count goes into its size, or 0 if that is unknown.
func (row *printedRow) parts() int {
	element, err := reduce.ParseType(row.Type)
	if err != nil || row.count == 0 {
		return 0
	}
	return row.Bytes / element.Size() / row.count
}

// impliedCollective tells collectives apart by their columns. All-gather and all-to-all look alike in
// newer logs, so the file's name decides between them.
func (row *printedRow) impliedCollective(path string) plan.Collective {
	reduces, parts := row.reduction != "" && row.reduction != "none", row.parts()
	named := collectiveIn(filepath.Base(path))
	switch {
	case parts == 1 && reduces && row.rooted:
		return plan.Reduce
	case parts == 1 && row.rooted:
		return plan.Broadcast
	case parts == 1 && reduces && named != plan.Send:
		return plan.AllReduce
	case parts > 1 && reduces:
		return plan.ReduceScatter
	case parts > 1 && !row.rooted && row.reduction == "" && named != plan.AllToAll:
		return plan.AllGather
	}
	return named
}

// impliedRanks works the number of ranks out from the count, or for an all-reduce from
// busbw = algbw * 2(n-1)/n. It returns 0 if the printed digits leave a doubt.
func (row *printedRow) impliedRanks(allReduce bool) int {
	if parts := row.parts(); parts > 1 {
		return parts
	}
	const rounding = 0.005
	ranksAt := func(algBW, busBW float64) float64 { return 2 * algBW / (2*algBW - busBW) }
	least := math.Ceil(ranksAt(row.algBW+rounding, row.BusBW-rounding))
	most := math.Floor(ranksAt(row.algBW-rounding, row.BusBW+rounding))
	if !allReduce || least != most || least < 2 || least > 1<<20 {
		return 0
	}
	return int(least)
}
