package dl

import (
	"path/filepath"
	"strings"
	"testing"
)

func TestCallsIntoLibc(t *testing.T) {
	libc, err := Open("libc.so.6")
	if err != nil {
		t.Fatal(err)
	}
	var strtol, strcpy, absent Func
	err = libc.Bind(map[string]*Func{"strtol": &strtol, "strcpy": &strcpy, "no_such_function": &absent})
	if err == nil || err.Error() != "libc.so.6 has no no_such_function" {
		t.Errorf("Bind gave %v", err)
	}
	if file := filepath.Base(strtol.File()); !strings.HasPrefix(file, "libc") {
		t.Errorf("strtol comes from %q", file)
	}

	frame := NewFrame()
	defer frame.Release()
	number := frame.Call(strtol, frame.Stage([]byte("42 left\x00")), frame.Out(0), 10)
	if rest := String(frame.Word(0)); number != 42 || rest != " left" {
		t.Errorf("strtol gave %d and %q", number, rest)
	}
	copied := make([]byte, 5)
	frame.Call(strcpy, frame.Pin(copied), frame.CString("text"))
	if string(copied) != "text\x00" {
		t.Errorf("strcpy gave %q", copied)
	}
}

func TestMissingLibraryIsNamed(t *testing.T) {
	if _, err := Open("libabsent.so"); err == nil || !strings.Contains(err.Error(), "libabsent.so") {
		t.Errorf("got %v", err)
	}
}
