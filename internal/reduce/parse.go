package reduce

import (
	"fmt"
	"slices"
	"strings"
)

// typeAliases holds the spellings of nccl-tests and the usual abbreviations.
var typeAliases = map[string]Type{
	"char": Int8, "int": Int32,
	"half": Float16, "fp16": Float16, "bf16": BFloat16,
	"float": Float32, "fp32": Float32, "double": Float64, "fp64": Float64,
	"fp8_e4m3": Float8E4M3, "fp8_e5m2": Float8E5M2,
}

// ParseType returns the type with the given name, which may be spelled as in nccl-tests, in any case.
func ParseType(name string) (Type, error) {
	lower := strings.ToLower(name)
	if i := slices.Index(typeNames[:NumTypes], lower); i >= 0 {
		return Type(i), nil
	}
	if t, ok := typeAliases[lower]; ok {
		return t, nil
	}
	return 0, fmt.Errorf("unknown element type %q: use one of %s", name, strings.Join(typeNames[:NumTypes], ", "))
}

// ParseOp returns the reduction with the given name, in any case.
func ParseOp(name string) (Op, error) {
	if i := slices.Index(opNames[:], strings.ToLower(name)); i >= 0 {
		return Op(i), nil
	}
	return 0, fmt.Errorf("unknown reduction %q: use one of %s", name, strings.Join(opNames[:], ", "))
}
