package reduce

import (
	"strings"
	"testing"
)

func TestParseType(t *testing.T) {
	names := map[string]Type{"half": Float16, "float": Float32, "double": Float64, "BF16": BFloat16}
	for typ := range NumTypes {
		names[typ.String()] = typ
	}
	for name, want := range names {
		if got, err := ParseType(name); got != want || err != nil {
			t.Errorf("ParseType(%q) = %v, %v; want %v", name, got, err, want)
		}
	}
	if _, err := ParseType("int16"); err == nil || !strings.Contains(err.Error(), "bfloat16") {
		t.Errorf("an unknown type gave %v, want an error that lists the types", err)
	}
}

func TestParseOp(t *testing.T) {
	for want := range NumOps {
		if got, err := ParseOp(strings.ToUpper(want.String())); got != want || err != nil {
			t.Errorf("ParseOp(%v) = %v, %v", want, got, err)
		}
	}
	if _, err := ParseOp("mean"); err == nil || !strings.Contains(err.Error(), "avg") {
		t.Errorf("an unknown op gave %v, want an error that lists the ops", err)
	}
}
