package textfile

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/text/encoding/unicode"
)

func saved(t *testing.T, text string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "saved")
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

func namedPipe(t *testing.T) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "pipe")
	if err := syscall.Mkfifo(path, 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

func streamed(path string) (lines []string, err error) {
	err = Stream(path, func(_ int, line string) error {
		lines = append(lines, line)
		return nil
	})
	return lines, err
}

func TestStreamsReadAlikeWhereverABlockEnds(t *testing.T) {
	var want []string
	for i := range 20_000 {
		want = append(want, strings.Repeat("µ", 1+i%7))
	}
	want = slices.Insert(want, 100, "")
	for _, end := range []string{"\n", "\r\n", "\r", "\r\r\n"} {
		text := strings.Join(want, end)
		utf16, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(text)
		if err != nil {
			t.Fatal(err)
		}
		for i, form := range []string{text, "\ufeff" + text + end, utf16} {
			if got, err := streamed(saved(t, form)); err != nil || !slices.Equal(got, want) {
				t.Errorf("form %d with %q has %d lines, %v", i, end, len(got), err)
			}
		}
	}
}

func TestLimitsAreExact(t *testing.T) {
	path := saved(t, "12345678")
	if text, err := Read(path, 8); text != "12345678" || err != nil {
		t.Errorf("got %q, %v", text, err)
	}
	if _, err := Read(path, 7); err == nil || !strings.HasPrefix(err.Error(), path+": it is larger than the limit of 7 B") {
		t.Errorf("got %v", err)
	}
	longest := strings.Repeat("x", MaxLineBytes-1)
	path = saved(t, "a\n"+longest+"\nx"+longest+"\n")
	if lines, err := streamed(path); len(lines) != 2 || err == nil || !strings.HasPrefix(err.Error(), path+":3: this line is longer") {
		t.Errorf("got %d lines, %v", len(lines), err)
	}
}

func TestAPipesWriterMayBeLateAndSlow(t *testing.T) {
	t.Parallel()
	path := namedPipe(t)
	time.AfterFunc(writerPatience/10, func() {
		if writer, err := os.OpenFile(path, os.O_WRONLY, 0); err == nil {
			time.Sleep(writerPatience)
			_, _ = writer.WriteString("a\nb\n")
			_ = writer.Close()
		}
	})
	if lines, err := streamed(path); err != nil || !slices.Equal(lines, []string{"a", "b"}) {
		t.Errorf("got %q, %v", lines, err)
	}
}

func TestAPipeWithoutAWriterIsRefused(t *testing.T) {
	t.Parallel()
	path := namedPipe(t)
	if _, err := Read(path, 8); err == nil || !strings.HasPrefix(err.Error(), path+": nothing writes") {
		t.Errorf("got %v", err)
	}
}
