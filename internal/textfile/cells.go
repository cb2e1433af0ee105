package textfile

import (
	"encoding/csv"
	"errors"
	"fmt"
	"regexp"
	"strings"
)

// spreadsheetError would pass for a comment, and hide the cells after it.
var spreadsheetError = regexp.MustCompile(`^(?:N/A|(?:REF|DIV/0|VALUE|NUM|NULL)!|NAME\?)`)

// Cells splits a line of a table at its semicolons, else its tabs, else its commas. It drops quotes,
// blanks around cells, a comment from # on, and empty cells at the end, so a comment has no cells.
func Cells(line string) ([]string, error) {
	line, comment, commented := strings.Cut(line, "#")
	if code := spreadsheetError.FindString(comment); code != "" {
		return nil, fmt.Errorf("#%s is a spreadsheet's error: put a value in its place", code)
	}
	if line = strings.TrimSpace(line); commented && strings.Count(line, `"`)%2 == 1 {
		line += `"` // a spreadsheet quoted the cell that holds the comment
	}
	if line == "" || strings.HasPrefix(line, "sep=") { // Excel's hint at the separator
		return nil, nil
	}
	reader := csv.NewReader(strings.NewReader(line))
	switch {
	case strings.Contains(line, ";"):
		reader.Comma = ';'
	case strings.Contains(line, "\t") && !commasOnly(line):
		reader.Comma = '\t'
	}
	reader.TrimLeadingSpace = reader.Comma != '\t'
	cells, err := reader.Read()
	if err != nil {
		return nil, errors.New("a quotation mark is out of place: remove it")
	}
	for i := range cells {
		cells[i] = strings.TrimSpace(cells[i])
	}
	for len(cells) > 0 && cells[len(cells)-1] == "" {
		cells = cells[:len(cells)-1]
	}
	return cells, nil
}

// commasOnly reports whether every tab in a line just pads a comma.
func commasOnly(line string) bool {
	for cell := range strings.SplitSeq(line, ",") {
		if strings.Contains(strings.TrimSpace(cell), "\t") {
			return false
		}
	}
	return true
}
