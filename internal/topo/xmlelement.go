package topo

import (
	"encoding/xml"
	"fmt"
	"strconv"
	"strings"
)

// An element reads attributes, and remembers the first that is wrong. Absent and empty ones give zero.
type element struct {
	name       string
	attributes []xml.Attr
	err        error
}

func (e *element) failf(format string, args ...any) {
	if e.err == nil {
		e.err = fmt.Errorf(format, args...)
	}
}

func (e *element) text(name string) (value string) {
	found := false
	for _, attribute := range e.attributes {
		if !strings.EqualFold(attribute.Name.Local, name) {
			continue
		}
		if found {
			e.failf("<%s> has %s twice: keep one", e.name, name)
		}
		value, found = strings.TrimSpace(attribute.Value), true
	}
	return value
}

func (e *element) require(name string) {
	if e.text(name) == "" {
		e.failf("<%s> needs the attribute %s", e.name, name)
	}
}

func (e *element) number(name string, least, most int) int {
	text := e.text(name)
	value, err := strconv.Atoi(text)
	if text != "" && (err != nil || value < least || value > most) {
		e.failf("%s=%.40q must be a whole number from %d to %d", name, text, least, most)
	}
	return value
}

func (e *element) hex(name string) int {
	text := e.text(name)
	value, valid := parseHex(text)
	if text != "" && !valid {
		e.failf("%s=%.40q must be a hexadecimal number such as 0x10de", name, text)
	}
	return value
}

func parseHex(text string) (int, bool) {
	digits, prefixed := strings.CutPrefix(strings.ToLower(text), "0x")
	value, err := strconv.ParseUint(digits, 16, 24)
	return int(value), prefixed && err == nil
}

func (e *element) busID(name string) string {
	e.require(name)
	busID, valid := ParseBusID(e.text(name))
	if !valid {
		e.failf("%s=%.40q is no PCI address: write it as 0000:1b:00.0", name, e.text(name))
	}
	return busID
}
