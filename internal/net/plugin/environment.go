package plugin

import (
	"strings"
	"sync"
	"unsafe"

	"github.com/shoal/shoal/internal/dl"
)

// cEnvironment is the C library's, which plugins read and write. Go has a copy of its own.
type cEnvironment struct{ environ, setenv dl.Func }

var loadEnvironment = sync.OnceValues(func() (*cEnvironment, error) {
	program, err := dl.Open("")
	if err != nil {
		return nil, err
	}
	e := new(cEnvironment)
	return e, program.Bind(map[string]*dl.Func{"environ": &e.environ, "setenv": &e.setenv})
})

func (e *cEnvironment) entries() (all []string) {
	word := func(address uintptr) uintptr { return *(*uintptr)(dl.Pointer(address)) }
	for next := word(e.environ.Address); next != 0 && word(next) != 0; next += unsafe.Sizeof(next) {
		all = append(all, dl.String(word(next)))
	}
	return all
}

func (e *cEnvironment) get(name string) string {
	for _, entry := range e.entries() {
		if value, found := strings.CutPrefix(entry, name+"="); found {
			return value
		}
	}
	return ""
}

// supply sets the variables that are not set.
func (e *cEnvironment) supply(variables map[string]string) {
	const overwrite = 0
	frame := dl.NewFrame()
	defer frame.Release()
	for name, value := range variables {
		frame.Call(e.setenv, frame.CString(name), frame.CString(value), overwrite)
	}
}
