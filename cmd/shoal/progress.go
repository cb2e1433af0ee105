package main

import (
	"io"
	"os"

	"github.com/schollz/progressbar/v3"
	"golang.org/x/term"
)

// progress is a bar that shows only on a terminal.
type progress struct{ bar *progressbar.ProgressBar }

func newProgress(to io.Writer, steps int) progress {
	file, isFile := to.(*os.File)
	return progress{progressbar.NewOptions(steps,
		progressbar.OptionSetWriter(to),
		progressbar.OptionSetVisibility(isFile && term.IsTerminal(int(file.Fd()))),
		progressbar.OptionSetRenderBlankState(true),
		progressbar.OptionShowCount(),
		progressbar.OptionSetPredictTime(false), // sizes grow, so steps are far from equal
		progressbar.OptionClearOnFinish(),
	)}
}

func (p progress) advance() { _ = p.bar.Add(1) }

// clear makes room for a line of output; advance draws the bar again.
func (p progress) clear() { _ = p.bar.Clear() }
