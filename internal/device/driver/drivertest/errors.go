package drivertest

import (
	"errors"
	"strings"
	"testing"
)

// ExpectError wants an error that mentions every text and, unless kind is nil, is of that kind.
func ExpectError(t *testing.T, err, kind error, texts ...string) {
	t.Helper()
	if err == nil || kind != nil && !errors.Is(err, kind) {
		t.Fatalf("got %v, want an error of kind %v", err, kind)
	}
	for _, text := range texts {
		if !strings.Contains(err.Error(), text) {
			t.Errorf("%q does not mention %q", err, text)
		}
	}
}
