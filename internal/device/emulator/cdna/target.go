package cdna

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"github.com/shoal/shoal/internal/device/codecache"
	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/device/hip"
)

// target is what differs between the architectures.
type target struct {
	compile         func(module driver.Module, fullName string) ([]byte, error)
	scopeOf         func(s *statement) scope
	tickNanoseconds uintptr
}

var targets = map[string]target{
	"gfx90a": {withHipRTC, cdna2Scope, 40},
	"gfx942": {withHipRTC, cdna3Scope, 10},
	"gfx950": {withClang, cdna3Scope, 10}, // which the hipRTC of ROCm 6 does not know
}

// IsTarget reports whether a name is that of an architecture that the interpreter runs, such as gfx942.
func IsTarget(name string) bool { return targets[name].compile != nil }

// cdna3Scope reads the two scope bits. Data that is marked as passing through once may be cached all the same.
func cdna3Scope(s *statement) scope {
	s.has("nt")
	switch low, high := s.has("sc0"), s.has("sc1"); {
	case low && high:
		return systemScope
	case high:
		return deviceScope
	}
	return blockScope
}

// cdna2Scope stands in for page attributes, which decide there. Stores to flags need no bit, because flags lie in
// memory that is not cached. So only the stores of bulk data, which have slc, are taken to stay in a cache.
func cdna2Scope(s *statement) scope {
	coherent, streaming := s.has("glc"), s.has("slc")
	switch {
	case s.name == "buffer_wbinvl1_vol":
		return deviceScope
	case streaming || strings.Contains(s.name, "_load_") && !coherent:
		return blockScope
	}
	return systemScope
}

// Object is a module as a GPU would be given it, with what LLVM's tools print of its instructions and its notes.
type Object struct {
	Code           []byte
	Listing, Notes string
}

// Compile builds a module for an architecture such as gfx942 and disassembles it, or finds both in the disk cache.
func Compile(module driver.Module, architecture string) (Object, error) {
	if !IsTarget(architecture) {
		return Object{}, fmt.Errorf("the interpreter does not run %q: choose gfx90a, gfx942 or gfx950", architecture)
	}
	fullName := architecture + ":sramecc+:xnack-"
	source, err := codecache.Read(module, append(hip.CompilerFlags(fullName), "with its listing")...)
	if err != nil {
		return Object{}, err
	}
	entry, err := codecache.Cache{}.Get(source.Key(), func() (codecache.Entry, error) {
		code, err := targets[architecture].compile(module, fullName)
		if err != nil {
			return codecache.Entry{}, err
		}
		files := []codecache.File{{Name: "module", Text: code}}
		listing, listingErr := runLLVM(files, "llvm-objdump", "--disassemble", "module")
		notes, notesErr := runLLVM(files, "llvm-readelf", "--notes", "module")
		return codecache.Entry{Code: code, Log: string(listing) + "\x00" + string(notes)}, errors.Join(listingErr, notesErr)
	})
	listing, notes, _ := strings.Cut(entry.Log, "\x00")
	return Object{entry.Code, listing, notes}, err
}

func withHipRTC(module driver.Module, fullName string) ([]byte, error) {
	return hip.Compile(module, fullName, driver.Options{})
}

func withClang(module driver.Module, fullName string) ([]byte, error) {
	source, err := codecache.Read(module, hip.CompilerFlags(fullName)...)
	if err != nil {
		return nil, err
	}
	return runLLVM(source.Files(), "clang", append(source.Flags,
		"--offload-device-only", "--no-gpu-bundle-output", "-nogpuinc", "-nogpulib", "-c", "-o", "-", "-x", "hip", source.Main.Name)...)
}

// runLLVM runs a tool in a folder that has the files.
func runLLVM(files []codecache.File, tool string, arguments ...string) ([]byte, error) {
	folder, err := os.MkdirTemp("", "shoal-cdna-")
	if err != nil {
		return nil, err
	}
	defer func() { _ = os.RemoveAll(folder) }()
	for _, file := range files {
		if err := os.WriteFile(filepath.Join(folder, file.Name), file.Text, 0o600); err != nil {
			return nil, err
		}
	}
	var complaints strings.Builder
	command := exec.Command(tool+"-22", arguments...)
	command.Dir, command.Stderr = folder, &complaints
	output, err := command.Output()
	if err != nil {
		return nil, fmt.Errorf("%s, which .ci/install hip provides: %w\n%s", tool, err, &complaints)
	}
	return output, nil
}
