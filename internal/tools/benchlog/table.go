package benchlog

import (
	"fmt"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/shoal/shoal/internal/textfile"
)

var (
	sizeColumn   = regexp.MustCompile(`(?i)^(?:message[ _]?)?(?:bytes|size)(?:[ _]*\(?(?:b|bytes)\)?)?$`)
	choiceColumn = regexp.MustCompile(`(?i)^(.+?)[ _/+-]+(ll128|ll|simple)(?:[ _]*[(\[]?(us|µs|μs|ms|ns)[)\]]?)?$`)
	thousands    = regexp.MustCompile(`^[1-9]\d{0,2},\d{3}$`)
	pointed      = regexp.MustCompile(`(?:^|;)[ "]*([1-9]\d{0,2}\.\d{3})[ "\r]*(?:;|$)`)
	decimalComma = regexp.MustCompile(`;[ "]*\d+,\d`)

	microsecondsIn = map[string]float64{"": 1, "us": 1, "µs": 1, "μs": 1, "ms": 1e3, "ns": 1e-3}
)

// A column of a latency table becomes a run.
type column struct {
	algorithm, protocol string
	microseconds        float64 // in its unit
	rows                []Row
}

// parseTable reads a table whose header is like bytes,tree_ll_us,ring_simple_us. Titles may stand above it.
func parseTable(path, text string) ([]Run, error) {
	var header []string
	var columns []*column // nil for the sizes and for a column without a name
	decimalCommas := decimalComma.MatchString(text)
	number, timings := 0, 0
	for line := range strings.SplitSeq(text, "\n") {
		number++
		if strings.HasPrefix(strings.TrimLeft(line, " "), "\t") {
			line = `""` + strings.TrimLeft(line, " ") // keep an empty first cell
		}
		cells, err := textfile.Cells(line)
		switch {
		case header == nil:
			if err = nil; len(cells) > 1 && slices.ContainsFunc(cells, sizeColumn.MatchString) {
				header = cells
				columns, err = parseHeader(cells)
			}
		case decimalCommas && pointed.MatchString(line):
			err = fmt.Errorf("other cells have decimal commas, so the point in %s could mark thousands: drop it, or write a comma",
				pointed.FindStringSubmatch(line)[1])
		case err == nil && len(cells) > 0 && !slices.Equal(cells, header):
			err = addTableRow(columns, slices.IndexFunc(header, sizeColumn.MatchString), cells, number)
			if timings += len(cells) - 1; timings > maxRows {
				err = ErrTooManyRows
			}
		}
		if err != nil {
			return nil, textfile.Errorf(path, number, "%w", err)
		}
	}
	var runs []Run
	for _, c := range columns {
		if c != nil && len(c.rows) > 0 {
			runs = append(runs, Run{Path: path, Line: c.rows[0].Line, Collective: collectiveIn(filepath.Base(path)), Rows: c.rows})
		}
	}
	return runs, nil
}

func parseHeader(cells []string) ([]*column, error) {
	columns := make([]*column, len(cells))
	for i, name := range cells {
		if name == "" || i == slices.IndexFunc(cells, sizeColumn.MatchString) {
			continue
		}
		m := choiceColumn.FindStringSubmatch(strings.ToLower(name))
		if m == nil || microsecondsIn[m[3]] == 0 {
			return nil, fmt.Errorf("the column %.40q names no algorithm and protocol: call it like ring_ll128_us, or delete it", name)
		}
		columns[i] = &column{algorithm: strings.ReplaceAll(m[1], " ", "_"), protocol: m[2], microseconds: microsecondsIn[m[3]]}
	}
	return columns, nil
}

func addTableRow(columns []*column, sizeAt int, cells []string, line int) error {
	if len(cells) > len(columns) || len(cells) <= sizeAt {
		return fmt.Errorf("this row has %d cells, and the header has %d", len(cells), len(columns))
	}
	bytes, err := textfile.ParseSize(cells[sizeAt])
	if err != nil || bytes == 0 {
		return err
	}
	for i, cell := range cells {
		c := columns[i]
		if c == nil || slices.Contains([]string{"", "-", "n/a", "na", "nan"}, strings.ToLower(cell)) {
			continue
		}
		if thousands.MatchString(cell) {
			return fmt.Errorf("the comma in %s could mark thousands or decimals: drop it, or write a point", cell)
		}
		time, err := strconv.ParseFloat(strings.Replace(cell, ",", ".", 1), 64)
		if err != nil || !(time > 1e-9 && time < 1e15) {
			return fmt.Errorf("%.40q is not a time: write a number above 0, or leave the cell empty", cell)
		}
		c.rows = append(c.rows, Row{
			Line: line, Bytes: bytes, Microseconds: time * c.microseconds, Algorithm: c.algorithm, Protocol: c.protocol,
		})
	}
	return nil
}
