// Package dl loads shared libraries at run time and calls them without cgo.
package dl

import (
	"errors"
	"fmt"
	"io/fs"
	"runtime"
	"strings"
	"unsafe"

	"github.com/ebitengine/purego"
	"golang.org/x/sys/unix"
)

// Library is a shared library. It stays loaded until the process ends.
type Library struct {
	name   string
	handle uintptr
}

// Func is a C function whose parameters and result are integers or pointers.
type Func struct {
	Name    string
	Address uintptr
}

type openError struct{ name, reason string }

func (e openError) Error() string { return e.reason }

func (e openError) Is(target error) bool {
	return target == fs.ErrNotExist && strings.HasPrefix(e.reason, e.name+": ") && strings.Contains(e.reason, "No such file")
}

// Open loads a library by path, or by name from the loader's search path. The error is fs.ErrNotExist
// if the library itself is missing, and not one that it needs.
func Open(name string) (*Library, error) {
	// The loader keeps its error message per thread.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	handle, err := purego.Dlopen(name, purego.RTLD_NOW|purego.RTLD_LOCAL)
	if err != nil {
		return nil, openError{name, err.Error()}
	}
	return &Library{name: name, handle: handle}, nil
}

// Lookup finds a function, and reports whether the library has it.
func (l *Library) Lookup(name string) (Func, bool) {
	address, err := purego.Dlsym(l.handle, name)
	return Func{Name: name, Address: address}, err == nil
}

// Bind looks up each name and stores the function. The error lists all that are missing.
func (l *Library) Bind(functions map[string]*Func) error {
	var missing []error
	for name, function := range functions {
		var found bool
		if *function, found = l.Lookup(name); !found {
			missing = append(missing, fmt.Errorf("%s has no %s", l.name, name))
		}
	}
	return errors.Join(missing...)
}

// File returns the path of the library that defines the function, or "" if the loader cannot tell.
func (fn Func) File() string {
	dladdr, found := (&Library{handle: purego.RTLD_DEFAULT}).Lookup("dladdr")
	if !found {
		return ""
	}
	frame := NewFrame()
	defer frame.Release()
	// The file's name is the first of Dl_info's four words.
	if frame.Call(dladdr, fn.Address, frame.Out(0)) == 0 {
		return ""
	}
	return String(frame.Word(0))
}

// Pointer converts the address of memory that the Go collector does not manage.
func Pointer(address uintptr) unsafe.Pointer {
	return *(*unsafe.Pointer)(unsafe.Pointer(&address))
}

// String copies a C string. A null pointer gives "".
func String(address uintptr) string {
	return unix.BytePtrToString((*byte)(Pointer(address)))
}
