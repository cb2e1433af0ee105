package config

import (
	"errors"
	"fmt"
	"net"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"
)

// kind is a type of value. Its parse errors say what to write; the caller adds the variable and its text.
type kind[T any] struct {
	syntax string // Markdown
	parse  func(text string) (T, error)
}

// field is a kind bound to its place in a Config.
type field struct {
	syntax string
	set    func(c *Config, variable, text string) error
	clear  func(c *Config)
	text   func(c *Config) string // equal for values that mean the same
}

// sourced is a value that remembers how the user wrote it.
type sourced interface{ setSource(variable, text string) }

func bind[T any](k kind[T], place func(*Config) *T) field {
	return field{
		syntax: k.syntax,
		set: func(c *Config, variable, text string) (err error) {
			text = strings.TrimSpace(text)
			*place(c), err = k.parse(text)
			if value, ok := any(place(c)).(sourced); ok {
				value.setSource(variable, text)
			}
			return err
		},
		clear: func(c *Config) { *place(c) = *new(T) },
		text:  func(c *Config) string { return fmt.Sprint(*place(c)) },
	}
}

var anyText = kind[string]{"text", func(text string) (string, error) { return text, nil }}

var path = kind[string]{"path", func(text string) (string, error) { return filepath.Clean(text), nil }}

var paths = kind[[]string]{"`path:path`", func(text string) ([]string, error) {
	var list []string
	for _, name := range filepath.SplitList(text) {
		if name != "" {
			list = append(list, filepath.Clean(name))
		}
	}
	return list, nil
}}

var boolean = kind[bool]{"`0`, `1`", func(text string) (bool, error) {
	switch strings.ToLower(text) {
	case "true", "yes", "on":
		return true, nil
	case "false", "no", "off":
		return false, nil
	}
	n, err := count.parse(text)
	if err != nil {
		return false, errors.New(writeSwitch)
	}
	return n != 0, nil
}}

var count = kind[int]{"number", func(text string) (int, error) {
	n, err := strconv.ParseInt(text, 0, 32)
	if err != nil || n < 0 {
		return 0, errors.New("write a whole number from 0 to 2147483647")
	}
	return int(n), nil
}}

var duration = kind[time.Duration]{"duration", func(text string) (time.Duration, error) {
	d, err := time.ParseDuration(text)
	if err != nil || d < 0 {
		return 0, errors.New("write a duration with its unit, such as 500ms, 30s or 10m")
	}
	return d, nil
}}

const writeHostAndPort = "write host:port, ipv4:port or [ipv6]:port, with a port from 1 to 65535"

var hostAndPort = kind[string]{"`host:port`", func(text string) (string, error) {
	host, port, err := net.SplitHostPort(text)
	if number, _ := strconv.Atoi(port); err != nil || host == "" || number < 1 || number > 65535 {
		return "", errors.New(writeHostAndPort)
	}
	return text, nil
}}

var interfaceList = kind[string]{"`[^][=]name,name`", func(text string) (string, error) {
	_, err := ParseInterfaceFilter(text)
	return text, err
}}

func oneOf(words ...string) kind[string] {
	return kind[string]{"`" + strings.Join(words, "`, `") + "`", func(text string) (string, error) {
		i := slices.IndexFunc(words, func(word string) bool { return strings.EqualFold(word, text) })
		if i < 0 {
			return "", fmt.Errorf("write one of %s", strings.Join(words, ", "))
		}
		return words[i], nil
	}}
}
