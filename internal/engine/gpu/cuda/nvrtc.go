package cuda

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/shoal/shoal/internal/dl"
	"github.com/shoal/shoal/internal/engine/gpu/codecache"
	"github.com/shoal/shoal/internal/engine/gpu/driver"
)

// Values of nvrtcResult.
const (
	nvrtcInvalidOption  = 5
	nvrtcBuiltinFailure = 7
)

// Compile builds a module for a target such as sm_90, or finds it in the disk cache. It needs
// neither a GPU nor a driver. The log has each kernel's registers, stack and spills.
func Compile(m driver.Module, target string, o driver.Options) (cubin []byte, log string, err error) {
	source, err := readSource(m, target)
	if err != nil {
		return nil, "", err
	}
	entry, err := compileCached(source, o, 0)
	return entry.Code, entry.Log, err
}

func readSource(module driver.Module, target string) (codecache.Source, error) {
	return codecache.Read(module, "--gpu-architecture="+target, "--std=c++17",
		"--fmad=false", "--ftz=false", "--prec-div=true", "--prec-sqrt=true", "--ptxas-options=-v")
}

// compileCached gives code of no later generation than maxGeneration, unless that is zero.
func compileCached(source codecache.Source, options driver.Options, maxGeneration int) (codecache.Entry, error) {
	cache := codecache.Cache{Dir: options.CacheDir, MaxGeneration: maxGeneration}
	return cache.Get(source.Key(), func() (codecache.Entry, error) {
		compiler, err := findNVRTC(options.Compiler, maxGeneration)
		if err != nil {
			return codecache.Entry{}, err
		}
		return compiler.compile(source)
	})
}

type nvrtc struct {
	major, minor int

	version, errorString, createProgram, compileProgram, destroyProgram dl.Func
	logSize, log, cubinSize, cubin                                      dl.Func
}

func (n *nvrtc) symbols() map[string]*dl.Func {
	return map[string]*dl.Func{
		"nvrtcVersion":           &n.version,
		"nvrtcGetErrorString":    &n.errorString,
		"nvrtcCreateProgram":     &n.createProgram,
		"nvrtcCompileProgram":    &n.compileProgram,
		"nvrtcDestroyProgram":    &n.destroyProgram,
		"nvrtcGetProgramLogSize": &n.logSize,
		"nvrtcGetProgramLog":     &n.log,
		"nvrtcGetCUBINSize":      &n.cubinSize,
		"nvrtcGetCUBIN":          &n.cubin,
	}
}

func loadNVRTC(name string, maxGeneration int) (*nvrtc, error) {
	library, err := dl.Open(name)
	if err != nil {
		return nil, err
	}
	n := new(nvrtc)
	if err := library.Bind(n.symbols()); err != nil {
		return nil, err
	}
	frame := dl.NewFrame()
	defer frame.Release()
	if err := n.call(frame, n.version, frame.Out(0), frame.Out(1)); err != nil {
		return nil, err
	}
	n.major, n.minor = int(frame.Word(0)), int(frame.Word(1))
	if n.major < oldestCUDA {
		return nil, fmt.Errorf("%s is from CUDA %d, which is too old", name, n.major)
	}
	if maxGeneration != 0 && n.major > maxGeneration {
		return nil, fmt.Errorf("%s is from CUDA %d, but the driver is for CUDA %d", name, n.major, maxGeneration)
	}
	// NVRTC asks the loader for this library by name, which fails in a folder that the loader does
	// not search unless the library is loaded already. If it lies elsewhere, NVRTC may still find it.
	_, _ = dl.Open(n.builtins())
	return n, nil
}

func (n *nvrtc) builtins() string {
	return filepath.Join(filepath.Dir(n.version.File()), fmt.Sprintf("libnvrtc-builtins.so.%d.%d", n.major, n.minor))
}

func (n *nvrtc) compile(source codecache.Source) (codecache.Entry, error) {
	frame := dl.NewFrame()
	defer frame.Release()
	var names, texts []string
	for _, header := range source.Headers {
		names, texts = append(names, header.Name), append(texts, string(header.Text))
	}
	err := n.call(frame, n.createProgram, frame.Out(0), frame.CString(string(source.Main.Text)),
		frame.CString(source.Main.Name), uintptr(len(names)), frame.CStrings(texts), frame.CStrings(names))
	if err != nil {
		return codecache.Entry{}, err
	}
	program := frame.Word(0)
	defer func() { frame.Call(n.destroyProgram, frame.In(0, program)) }()

	flags := slices.Clone(source.Flags)
	if n.major > 12 || n.minor >= 9 {
		// NVRTC's own cache would initialise the driver, and a hit in it has no log from ptxas.
		flags = append(flags, "--no-cache")
	}
	compileErr := n.call(frame, n.compileProgram, program, uintptr(len(flags)), frame.CStrings(flags))
	log, err := n.fetch(frame, program, n.logSize, n.log)
	entry := codecache.Entry{Log: strings.TrimSpace(unix.ByteSliceToString(log)), Generation: n.major}
	if compileErr != nil {
		return entry, fmt.Errorf("compiling %s with NVRTC %d.%d: %w\n%s", source.Main.Name, n.major, n.minor, compileErr, entry.Log)
	}
	if err != nil {
		return entry, err
	}
	if entry.Code, err = n.fetch(frame, program, n.cubinSize, n.cubin); err == nil && len(entry.Code) == 0 {
		err = fmt.Errorf("compiling %s gave no machine code: name a real target, such as sm_90", source.Main.Name)
	}
	return entry, err
}

// fetch reads one of a program's outputs.
func (n *nvrtc) fetch(frame *dl.Frame, program uintptr, size, content dl.Func) ([]byte, error) {
	if err := n.call(frame, size, program, frame.Out(0)); err != nil || frame.Word(0) == 0 {
		return nil, err
	}
	output := make([]byte, frame.Word(0))
	return output, n.call(frame, content, program, frame.Pin(output))
}

func (n *nvrtc) call(frame *dl.Frame, fn dl.Func, arguments ...uintptr) error {
	code := int32(frame.Call(fn, arguments...))
	if code == success {
		return nil
	}
	err := fmt.Errorf("%s: %s", fn.Name, dl.String(frame.Call(n.errorString, uintptr(code))))
	switch code {
	case nvrtcInvalidOption:
		return fmt.Errorf("%w: if the GPU is newer than this NVRTC, set SHOAL_NVRTC to a later one", err)
	case nvrtcBuiltinFailure:
		return fmt.Errorf("%w: restore %s, which comes with NVRTC", err, n.builtins())
	}
	return err
}
