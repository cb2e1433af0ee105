package config

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"

	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/quant"
)

// CompressionMode is a user's choice of precision. The zero value is no choice.
type CompressionMode uint8

// The modes.
const (
	CompressOff CompressionMode = iota + 1
	CompressFP8
	CompressInt8
	CompressAuto
	CompressInt6
	CompressInt4
	NumCompressionModes
)

var compressionNames = []string{"default", "off", "fp8", "int8", "auto", "int6", "int4"}

var compressionModes = [quant.NumFormats]CompressionMode{
	quant.FP8: CompressFP8, quant.Int8: CompressInt8, quant.Int6: CompressInt6, quant.Int4: CompressInt4,
}

// CompressionAs returns the mode that asks for a format.
func CompressionAs(format quant.Format) CompressionMode { return compressionModes[format] }

// Format returns the format in which the mode compresses, if it does. That of auto is FP8.
func (m CompressionMode) Format() quant.Format {
	return quant.Format(max(0, slices.Index(compressionModes[:], m)))
}

func (m CompressionMode) String() string {
	if int(m) < len(compressionNames) {
		return compressionNames[m]
	}
	return fmt.Sprintf("compression(%d)", m)
}

// ParseCompression reads the name of a mode.
func ParseCompression(text string) (CompressionMode, error) { return compressionMode.parse(text) }

// Compression holds the settings of low-precision collectives.
type Compression struct {
	LowPrecision         CompressionMode
	LowPrecisionMinBytes int
	// RCCLX's switches, which count only while LowPrecision is unset.
	fp8Everywhere bool
	fp8For        [plan.NumCollectives]bool
}

// CompressionOf returns the mode for a call whose larger buffer has the given length.
func (c *Config) CompressionOf(collective plan.Collective, bytes int) CompressionMode {
	switch {
	case bytes < c.LowPrecisionMinBytes, c.Invariant && collective == plan.AllReduce:
		return CompressOff
	case c.LowPrecision != 0:
		return c.LowPrecision
	case c.fp8Everywhere || c.fp8For[collective]:
		return CompressFP8
	}
	return CompressOff
}

var compressionSettings = []setting{
	{
		name: "SHOAL_LOW_PRECISION", unset: "`fp8` where a switch below is on, and otherwise `off`", shared: true,
		field: bind(compressionMode, func(c *Config) *CompressionMode { return &c.LowPrecision }),
		help:  "How large floating-point collectives are [compressed](low-precision.md).",
	},
	{
		name: "SHOAL_LOW_PRECISION_MIN_BYTES", initial: "16M", shared: true,
		field: bind(byteCount, func(c *Config) *int { return &c.LowPrecisionMinBytes }),
		help:  "A call is compressed only if its larger buffer has at least this size.",
	},
	{
		name: "SHOAL_LOW_PRECISION_ENABLE", aliases: []string{"RCCL_LOW_PRECISION_ENABLE"}, initial: "0", shared: true,
		field: bind(boolean, func(c *Config) *bool { return &c.fp8Everywhere }),
		help:  "Use FP8 for all four collectives below.",
	},
	fp8Switch(plan.AllReduce), fp8Switch(plan.AllGather), fp8Switch(plan.ReduceScatter), fp8Switch(plan.AllToAll),
}

func fp8Switch(collective plan.Collective) setting {
	name := "_LOW_PRECISION_ENABLE_" + strings.ToUpper(collective.String())
	return setting{
		name: "SHOAL" + name, aliases: []string{"RCCL" + name}, initial: "0", shared: true,
		field: bind(boolean, func(c *Config) *bool { return &c.fp8For[collective] }),
		help:  fmt.Sprintf("Use FP8 for `%v`.", collective),
	}
}

var compressionName = oneOf(compressionNames[CompressOff:]...)

var compressionMode = kind[CompressionMode]{compressionName.syntax, func(text string) (CompressionMode, error) {
	name, err := compressionName.parse(text)
	return CompressionMode(max(0, slices.Index(compressionNames, name))), err
}}

var byteCount = kind[int]{"size", func(text string) (int, error) {
	bytes, err := ParseSize(text)
	if err != nil {
		return 0, errors.New("write bytes as 4096, 16K, 4M or 1G")
	}
	return bytes, nil
}}

// ParseSize reads a number of bytes such as 8, 16K, 1.5M or 2GiB. The units are powers of 1024.
func ParseSize(text string) (int, error) {
	number, unit := strings.TrimSuffix(strings.ToUpper(text), "B"), 1.0
	for i, letter := range "KMGT" {
		if digits, found := strings.CutSuffix(strings.TrimSuffix(number, "I"), string(letter)); found {
			number, unit = digits, math.Pow(1024, float64(i+1))
			break
		}
	}
	value, err := strconv.ParseFloat(number, 64)
	if bytes := value * unit; err == nil && bytes >= 0 && bytes <= 1<<50 {
		return int(bytes), nil
	}
	return 0, fmt.Errorf("%q is not a size: write bytes as 8, 16K, 4M or 1G", text)
}
