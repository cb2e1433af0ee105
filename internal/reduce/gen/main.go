// Command gen writes package reduce's amd64 assembly and the Go code that declares and selects it.
// It is a module of its own so that programs that import Shoal do not depend on avo.
package main

import (
	"flag"
	"fmt"
	"log"
	"os"
	"path/filepath"
	"strings"

	"github.com/mmcloughlin/avo/build"
	"github.com/mmcloughlin/avo/pass"
	"github.com/mmcloughlin/avo/printer"
)

const buildConstraint = "!purego"

func main() {
	dir := flag.String("dir", "..", "the `directory` of package reduce")
	flag.Parse()
	for _, set := range []isa{avx2, avx512} {
		if err := generate(*dir, set); err != nil {
			log.Fatalf("generating the %s routines: %v", set.name, err)
		}
	}
}

func generate(dir string, set isa) error {
	e := newEmitter(set)
	e.ConstraintExpr(buildConstraint)
	all := routines()
	for _, r := range all {
		e.reduction(r)
	}
	e.copyLines("copyLines", false)
	e.copyLines("streamLines", true)

	assembly, err := compile(e.Context)
	if err != nil {
		return err
	}
	declarations, err := goSource(e, all)
	if err != nil {
		return err
	}
	base := filepath.Join(dir, fmt.Sprintf("%s_gen_amd64", strings.ToLower(set.name)))
	if err := os.WriteFile(base+".s", assembly, 0o644); err != nil {
		return err
	}
	return os.WriteFile(base+".go", declarations, 0o644)
}

func compile(ctx *build.Context) ([]byte, error) {
	file, err := ctx.Result()
	if err != nil {
		return nil, err
	}
	if err := pass.Compile.Execute(file); err != nil {
		return nil, err
	}
	return printer.NewGoAsm(printer.Config{Name: "internal/reduce/gen"}).Print(file)
}
