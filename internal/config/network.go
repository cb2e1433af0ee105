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
	// UCXIfAble gives way to TCP if UCX does not start on some rank.
	UCXIfAble = "auto"
)

// networkName also takes the names of NCCL's own networks, and of the UCX and verbs plugins.
var networkName = kind[string]{"`tcp`, `ucx`, `auto`", func(text string) (string, error) {
	switch name := strings.ToLower(text); {
	case name == TCP, name == "socket":
		return TCP, nil
	case strings.HasPrefix(name, UCX):
		return UCX, nil
	case name == UCXIfAble, strings.HasPrefix(name, "ib"):
		return UCXIfAble, nil
	}
	return "", errors.New("write tcp, ucx or auto: NCCL's net plugins are not loaded")
}}

// optionalByte is "" for NCCL's -1, which leaves the choice to the library.
var optionalByte = kind[string]{"0 to 255", func(text string) (string, error) {
	if text == "-1" {
		return "", nil
	}
	n, err := strconv.ParseUint(text, 0, 8)
	if err != nil {
		return "", errors.New(writeByte)
	}
	return strconv.FormatUint(n, 10), nil
}}

const noP2P = "LOC"

var p2pLevels = []string{noP2P, "NVL", "NVB", "C2C", "XGMI", "PIX", "PXB", "P2C", "PXN", "PHB", "SYS"}

// p2pLevel also takes the numbers of NCCL's early versions, which had no NVL.
var p2pLevel = kind[string]{"`LOC`, `NVL`, ...", func(text string) (string, error) {
	if n, err := count.parse(text); err == nil {
		return []string{noP2P, "PIX", "PXB", "PHB", "SYS"}[min(n, 4)], nil
	}
	return oneOf(p2pLevels...).parse(text)
}}
