package device

import (
	"errors"
	"fmt"
	"io/fs"
	"testing"

	"github.com/shoal/shoal/internal/device/driver"
)

func TestDetectionReportsTheMostTellingFailure(t *testing.T) {
	unloadable, empty, broken := errors.New("unloadable"), errors.New("empty"), errors.New("broken")
	missing := fmt.Errorf("%w: %w", unloadable, fs.ErrNotExist)
	for _, c := range []struct {
		a, b, want error
		noGPU      bool
	}{
		{nil, missing, nil, false},
		{nil, empty, nil, false},
		{nil, broken, nil, false},
		{broken, empty, broken, false},
		{empty, unloadable, empty, true},
		{unloadable, missing, unloadable, true},
		{missing, missing, errNoRuntime, true},
	} {
		failing := func(err error) candidate {
			return candidate{open: func() (driver.Driver, error) { return nil, err }, absent: unloadable, noDevice: empty}
		}
		for _, order := range [][]candidate{{failing(c.a), failing(c.b)}, {failing(c.b), failing(c.a)}} {
			if _, err := detect(order); !errors.Is(err, c.want) || errors.Is(err, driver.ErrNoGPU) != c.noGPU {
				t.Errorf("%v and %v gave %v, want %v", c.a, c.b, err, c.want)
			}
		}
	}
}
