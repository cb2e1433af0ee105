package msccl

import (
	"encoding/xml"
	"fmt"
	"strconv"
	"strings"

	"github.com/shoal/shoal/internal/plan"
)

// An element reads the attributes of an XML element, and remembers the first that is wrong.
type element struct {
	xml.StartElement
	problem string
}

func (e *element) failf(format string, args ...any) {
	if e.problem == "" {
		e.problem = fmt.Sprintf(format, args...)
	}
}

func (e *element) lookup(name string) (value string, found bool) {
	for _, attr := range e.Attr {
		if attr.Name.Local != name {
			continue
		}
		if found {
			e.failf("<%s> has %s twice: keep one", e.Name.Local, name)
		}
		value, found = strings.TrimSpace(attr.Value), true
	}
	return value, found
}

func (e *element) has(name string) bool {
	_, found := e.lookup(name)
	return found
}

func (e *element) text(name string) string {
	value, found := e.lookup(name)
	if !found {
		e.failf("<%s> needs the attribute %s", e.Name.Local, name)
	}
	return value
}

// number64 returns least in place of a value that is wrong, so the result is always safe to use.
func (e *element) number64(name string, least, most int64) int64 {
	text := e.text(name)
	value, err := strconv.ParseInt(text, 10, 64)
	if err != nil || value < least || value > most {
		e.failf("%s=%.40q must be a whole number from %d to %d", name, text, least, most)
		return least
	}
	return value
}

func (e *element) number(name string, least, most int) int {
	return int(e.number64(name, int64(least), int64(most)))
}

func (e *element) flag(name string) bool { return e.number(name, 0, 1) == 1 }

func (e *element) buffer(name string) plan.Place {
	switch text := e.text(name); text {
	case "i":
		return plan.Input
	case "o":
		return plan.Output
	case "s":
	default:
		e.failf("%s=%.40q must be i, o or s", name, text)
	}
	return plan.Scratch
}
