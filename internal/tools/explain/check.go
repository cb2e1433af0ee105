package explain

import (
	"errors"
	"fmt"

	"github.com/shoal/shoal/internal/plan/msccl"
)

// Verdicts is the result of checking several MSCCL files.
type Verdicts struct {
	OK    bool      `json:"ok"`
	Files []Verdict `json:"files"`
}

// Verdict is the result of checking an MSCCL file.
type Verdict struct {
	File string `json:"file"`
	OK   bool   `json:"ok"`
	*Summary
	*Fault
}

// Fault says what is wrong with a file and, as far as that applies, where.
type Fault struct {
	Error string `json:"error"`
	Line  *int   `json:"line,omitempty"`
	Rank  *int   `json:"rank,omitempty"`
	Block *int   `json:"block,omitempty"`
	Step  *int   `json:"step,omitempty"`
}

// Check verifies every file, whether or not an earlier one is wrong.
func Check(paths []string) Verdicts {
	var v Verdicts
	for _, path := range paths {
		v.Files = append(v.Files, check(path))
	}
	v.OK = v.Err() == nil
	return v
}

// Err returns an error if any file is wrong.
func (v Verdicts) Err() error {
	wrong := 0
	for _, file := range v.Files {
		if !file.OK {
			wrong++
		}
	}
	if wrong > 0 {
		return fmt.Errorf("refused %d of %s", wrong, count(len(v.Files), "file"))
	}
	return nil
}

func check(path string) Verdict {
	_, summary, err := open(path)
	if err == nil {
		return Verdict{File: path, OK: true, Summary: &summary}
	}
	fault := &Fault{Error: err.Error()}
	if at, ok := errors.AsType[*msccl.Error](err); ok {
		fault.Line, fault.Rank = atLeast(1, at.Line), atLeast(0, at.Rank)
		fault.Block, fault.Step = atLeast(0, at.Block), atLeast(0, at.Step)
	}
	return Verdict{File: path, Fault: fault}
}

func atLeast(least, value int) *int {
	if value < least {
		return nil
	}
	return &value
}
