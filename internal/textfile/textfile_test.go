package textfile

import (
	"maps"
	"slices"
	"testing"

	"golang.org/x/text/encoding/unicode"
)

func TestSavedFormsReadAlike(t *testing.T) {
	utf16, err := unicode.UTF16(unicode.BigEndian, unicode.UseBOM).NewEncoder().String("a\r\n\r\nµ\r\n")
	if err != nil {
		t.Fatal(err)
	}
	for _, saved := range []string{"a\n\nµ", "\ufeffa\r\n \r\n µ\r\n", "a\r\rµ\r", "a\r\r\n\r\r\nµ", utf16} {
		if got := maps.Collect(Lines(Decode([]byte(saved)))); !maps.Equal(got, map[int]string{1: "a", 3: "µ"}) {
			t.Errorf("%q has the lines %v", saved, got)
		}
	}
}

func TestCells(t *testing.T) {
	for line, want := range map[string][]string{
		"a, b ,c # d, e": {"a", "b", "c"},
		"a;1,5;;c;;":     {"a", "1,5", "", "c"},
		"a\t1,5\t\tc":    {"a", "1,5", "", "c"},
		"a,\tb":          {"a", "b"},
		`"a", "b # c"`:   {"a", "b"},
		`"# a, b",,,`:    nil,
		"sep=;":          nil,
	} {
		if got, err := Cells(line); err != nil || !slices.Equal(got, want) {
			t.Errorf("%q has the cells %q, %v", line, got, err)
		}
	}
	for _, line := range []string{`a,"b`, "a,#N/A,c", "#REF!,b"} {
		if cells, err := Cells(line); err == nil {
			t.Errorf("%s reads as %q", line, cells)
		}
	}
}

func TestSizes(t *testing.T) {
	for text, want := range map[string]int{
		"0": 0, "8b": 8, "8.0": 8, "16k": 16 << 10, "1.5M": 3 << 19, " 2 GiB": 2 << 30, "9223372036854775807": 1<<63 - 1,
	} {
		if got, err := ParseSize(text); err != nil || got != want {
			t.Errorf("%q reads as %d, %v", text, got, err)
		}
	}
	for _, text := range []string{"", "-1", "1.024", "1.000", "1,024", "1E+09", "4X", "0x10", "nan", "99999999T", "8iB"} {
		if got, err := ParseSize(text); err == nil {
			t.Errorf("%q reads as %d", text, got)
		}
	}
}

func FuzzText(f *testing.F) {
	f.Add([]byte("\xff\xfe4\x00M\x00;\x00\"\x00"))
	f.Add([]byte("1.5 MiB, \"8\" # size\r\n"))
	f.Fuzz(func(t *testing.T, data []byte) {
		for _, line := range Lines(Decode(data)) {
			cells, _ := Cells(line)
			for _, cell := range cells {
				if size, err := ParseSize(cell); err == nil {
					if again, err := ParseSize(FormatSize(size)); size < 1<<53 && (err != nil || again != size) {
						t.Errorf("%q reads as %d, then as %d, %v", cell, size, again, err)
					}
				}
			}
		}
	})
}
