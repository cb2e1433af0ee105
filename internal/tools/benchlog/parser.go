package benchlog

import (
	"errors"
	"strings"

	"github.com/shoal/shoal/internal/textfile"
)

// The limits of a file. A log may have any length, but a table or JSON is read whole.
const (
	maxWholeBytes = 4 << 20
	maxRows       = 50_000
)

// ErrTooManyRows ends the reading of a file whose timings would fill the memory.
var ErrTooManyRows = errors.New("it has more than the limit of 50,000 timings: split it, or give only the runs that matter")

// A Parser takes a file line by line, and finds out which kind it is.
type Parser struct {
	log         logReader
	begun, json bool
	whole       strings.Builder // empty once it is oversized
	oversized   bool
	err         error
}

// NewParser returns a parser whose errors name path.
func NewParser(path string) *Parser {
	p := &Parser{log: logReader{path: path}}
	p.log.reset()
	return p
}

// Take reads the next line. After an error it passes over the rest, and Runs returns that error too.
func (p *Parser) Take(number int, line string) error {
	if p.err != nil {
		return p.err
	}
	if p.oversized = p.oversized || p.whole.Len()+len(line) >= maxWholeBytes; p.oversized {
		p.whole.Reset()
	} else {
		p.whole.WriteString(line + "\n")
	}
	if line = strings.TrimSpace(line); line == "" {
		return nil
	}
	if !p.begun {
		p.begun, p.json = true, line[0] == '{'
	}
	if !p.json {
		p.err = p.log.take(number, line)
	} else if p.oversized {
		p.err = textfile.Errorf(p.log.path, 0, "it is larger than the limit of %s for JSON: split it between two reports",
			textfile.FormatSize(maxWholeBytes))
	}
	return p.err
}

// Runs ends the file. With the error for a damaged log, it returns what came before.
func (p *Parser) Runs() (runs []Run, err error) {
	path := p.log.path
	runs, err = p.log.end()
	switch {
	case p.err != nil:
		return runs, p.err
	case err != nil || len(runs) > 0:
		return runs, err
	case p.json:
		runs, err = parseJSON(path, p.whole.String())
	default:
		runs, err = parseTable(path, p.whole.String())
	}
	if err == nil && len(runs) == 0 {
		err = textfile.Errorf(path, 0, "no timings found: give the output of nccl-tests, rccl-tests or shoal bench, "+
			"or a table of up to %s with a header such as bytes,tree_ll_us,ring_simple_us", textfile.FormatSize(maxWholeBytes))
	}
	return runs, err
}
