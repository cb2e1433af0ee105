package main

import (
	"bytes"
	"fmt"
	"os"
)

const maxTextBytes = 1 << 30

func readText(path string) ([]byte, error) {
	info, err := os.Stat(path)
	switch {
	case err != nil:
		return nil, err
	case !info.Mode().IsRegular():
		return nil, fmt.Errorf("%s is not a regular file: give a text file that every rank can read", path)
	case info.Size() > maxTextBytes:
		return nil, fmt.Errorf("%s is over 1 GiB, and every rank holds all of it: give a part", path)
	}
	text, err := os.ReadFile(path)
	switch {
	case err != nil:
		return nil, err
	case len(text) <= contextBytes:
		return nil, fmt.Errorf("%s has %d bytes: give a text of at least %d", path, len(text), contextBytes+1)
	case bytes.IndexByte(text, 0) >= 0:
		return nil, fmt.Errorf("%s holds zero bytes, so it is binary or UTF-16: give plain text, such as UTF-8", path)
	}
	return text, nil
}
