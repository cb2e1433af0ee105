package doctor

import (
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// matrix is a table of nvidia-smi topo -m or of rocm-smi --showtopo. It has a column for each device and a row for
// each GPU, which come first.
type matrix struct {
	path    string
	line    int
	title   string // in lower case; only rocm-smi's have one
	devices []string
	gpus    int
	rows    [][]string
}

const (
	// maxColumns is more GPUs and adapters than a host has.
	maxColumns = 256
	weights    = "weight"
	linkTypes  = "link type"
)

var (
	matrixTitle = regexp.MustCompile(`(?i)(weight|hops|link type) between two GPUs`)
	matrixCell  = regexp.MustCompile(`^(X|NV\d+|PIX|PXB|PHB|NODE|SYS|SOC|C2C|XGMI|PCIE|N/A|\d+)$`)
	gpuName     = regexp.MustCompile(`^GPU\d+$`)
	// decoration is what terminals, Markdown and spreadsheets put around cells. Pasting can drop a colour's escape.
	decoration = regexp.MustCompile("\ufffd?\\[\\d+m|[|*>,;\"]")
)

// matrixReader finds such tables among any other text.
type matrixReader struct {
	title string
	open  *matrix
}

// take returns a table when its last GPU's row has come. It leaves in open one that has begun.
func (r *matrixReader) take(path string, number int, line string) *matrix {
	if !strings.Contains(line, "GPU") {
		return nil
	}
	if title := matrixTitle.FindStringSubmatch(line); title != nil {
		r.title = strings.Clone(strings.ToLower(title[1]))
		return nil
	}
	if !strings.Contains(line, "GPU0") && r.open == nil {
		return nil
	}
	fields := strings.Fields(decoration.ReplaceAllString(strings.Clone(line), " "))
	start := slices.IndexFunc(fields, gpuName.MatchString)
	if start < 0 || len(fields) > 2*maxColumns {
		return nil
	}
	fields = fields[start:]
	if r.isHeader(fields) {
		r.begin(path, number, fields)
		return nil
	}
	m := r.open
	if m == nil || fields[0] != m.devices[len(m.rows)] || len(fields) <= len(m.devices) {
		return nil
	}
	cells := fields[1:][:len(m.devices)]
	if slices.ContainsFunc(cells, func(cell string) bool { return !matrixCell.MatchString(cell) }) {
		return nil
	}
	if m.rows = append(m.rows, cells); len(m.rows) < m.gpus {
		return nil
	}
	r.open = nil
	return m
}

// isHeader wants more than a mention of two GPUs: nvidia-smi's last columns, or a title of rocm-smi's before it.
func (r *matrixReader) isHeader(fields []string) bool {
	return fields[0] == "GPU0" && (len(fields) == 1 || !matrixCell.MatchString(fields[1])) && (r.title != "" || slices.Contains(fields, "Affinity"))
}

func (r *matrixReader) begin(path string, number int, fields []string) {
	if end := slices.Index(fields, "CPU"); end >= 0 {
		fields = fields[:end]
	}
	m := &matrix{path: path, line: number, title: r.title, devices: fields}
	for m.gpus < len(fields) && gpuName.MatchString(fields[m.gpus]) {
		m.gpus++
	}
	r.open, r.title = m, ""
}

// number reads a weight, or the count in NV18. It is zero for anything else.
func (m *matrix) number(gpu, column int) int {
	n, _ := strconv.Atoi(strings.TrimPrefix(m.rows[gpu][column], "NV"))
	return n
}
