package config

import (
	"errors"
	"strconv"
	"strings"
)

// The values of Config.Net.
const (
	TCP = "tcp"
	UCX = "ucx"
)

// networkName also takes the names of NCCL's own networks, and of the UCX and verbs plugins.
var networkName = kind[string]{"`tcp`, `ucx`", func(text string) (string, error) {
	switch name := strings.ToLower(text); {
	case name == TCP, name == "socket":
		return TCP, nil
	case strings.HasPrefix(name, UCX), strings.HasPrefix(name, "ib"):
		return UCX, nil
	}
	return "", errors.New("write tcp or ucx: NCCL's net plugins are not loaded")
}}

// optionalByte is "" for NCCL's -1, which leaves the choice to the library.
var optionalByte = kind[string]{"0 to 255", func(text string) (string, error) {
	if text == "-1" {
		return "", nil
	}
	n, err := strconv.ParseUint(text, 0, 8)
	if err != nil {
		return "", errors.New("write a whole number from 0 to 255")
	}
	return strconv.FormatUint(n, 10), nil
}}
