package driverapi

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/shoal/shoal/internal/device/codecache"
	"github.com/shoal/shoal/internal/dl"
)

// Compiler is NVRTC or hipRTC.
type Compiler struct {
	Name       string // with its version
	Generation int
	// Flags are added to every source's, and must not change the code.
	Flags []string
	// Instead replaces those of a source's flags that this compiler does not know.
	Instead  map[string]string
	Remedies map[int32]string // by error code

	errorString, createProgram, compileProgram, destroyProgram dl.Func
	logSize, log, codeSize, code                               dl.Func
}

// Symbols takes the prefix of the library's functions, and what it calls machine code.
func (c *Compiler) Symbols(prefix, code string) map[string]*dl.Func {
	return map[string]*dl.Func{
		prefix + "GetErrorString":      &c.errorString,
		prefix + "CreateProgram":       &c.createProgram,
		prefix + "CompileProgram":      &c.compileProgram,
		prefix + "DestroyProgram":      &c.destroyProgram,
		prefix + "GetProgramLogSize":   &c.logSize,
		prefix + "GetProgramLog":       &c.log,
		prefix + "Get" + code + "Size": &c.codeSize,
		prefix + "Get" + code:          &c.code,
	}
}

func (c *Compiler) compile(source codecache.Source) (codecache.Entry, error) {
	frame := dl.NewFrame()
	defer frame.Release()
	var names, texts []string
	for _, header := range source.Headers {
		names, texts = append(names, header.Name), append(texts, string(header.Text))
	}
	err := c.Call(frame, c.createProgram, frame.Out(0), frame.CString(string(source.Main.Text)),
		frame.CString(source.Main.Name), uintptr(len(names)), frame.CStrings(texts), frame.CStrings(names))
	if err != nil {
		return codecache.Entry{}, err
	}
	program := frame.Word(0)
	defer func() { frame.Call(c.destroyProgram, frame.In(0, program)) }()

	flags := slices.Concat(source.Flags, c.Flags)
	for i, flag := range flags {
		flags[i] = cmp.Or(c.Instead[flag], flag)
	}
	compileErr := c.Call(frame, c.compileProgram, program, uintptr(len(flags)), frame.CStrings(flags))
	log, err := c.fetch(frame, program, c.logSize, c.log)
	entry := codecache.Entry{Log: strings.TrimSpace(unix.ByteSliceToString(log)), Generation: c.Generation}
	if compileErr != nil {
		return entry, fmt.Errorf("compiling %s with %s: %w\n%s", source.Main.Name, c.Name, compileErr, entry.Log)
	}
	if err != nil {
		return entry, err
	}
	if entry.Code, err = c.fetch(frame, program, c.codeSize, c.code); err == nil && len(entry.Code) == 0 {
		err = fmt.Errorf("compiling %s gave no machine code: name a real target, such as sm_90 or gfx942", source.Main.Name)
	}
	return entry, err
}

// fetch reads one of a program's outputs.
func (c *Compiler) fetch(frame *dl.Frame, program uintptr, size, content dl.Func) ([]byte, error) {
	if err := c.Call(frame, size, program, frame.Out(0)); err != nil || frame.Word(0) == 0 {
		return nil, err
	}
	output := make([]byte, frame.Word(0))
	return output, c.Call(frame, content, program, frame.Pin(output))
}

// Call calls one of the library's functions.
func (c *Compiler) Call(frame *dl.Frame, fn dl.Func, arguments ...uintptr) error {
	code := int32(frame.Call(fn, arguments...))
	if code == Success {
		return nil
	}
	err := fmt.Errorf("%s: %s", fn.Name, dl.String(frame.Call(c.errorString, uintptr(code))))
	if remedy, found := c.Remedies[code]; found {
		return fmt.Errorf("%w: %s", err, remedy)
	}
	return err
}
