package msccl

import (
	"fmt"
	"math/bits"
	"os"
	"path/filepath"
	"strings"

	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/textfile"
)

// Algorithm is a verified file, ready to run. Its plan's chunks hold exactly count/ChunksPerPart elements.
type Algorithm struct {
	Name     string
	Path     string
	Plan     *plan.Plan
	Protocol plan.Protocol
	Digest   [32]byte // SHA-256 of the file, by which ranks can tell that they have the same one
	Dialect  Dialect
	Sizes    SizeRange
}

// Open reads, verifies and lowers a file.
func Open(path string) (*Algorithm, error) {
	source, err := textfile.Open(path)
	if err != nil {
		return nil, fmt.Errorf("MSCCL file: %w", err)
	}
	defer source.Close()
	f, err := Read(source, path)
	if err != nil {
		return nil, err
	}
	p, err := f.Lower()
	if err != nil {
		return nil, err
	}
	if p.Name == "" {
		p.Name = filepath.Base(path)
	}
	return &Algorithm{p.Name, path, p, f.Protocol, f.Digest, f.Dialect, f.Sizes}, nil
}

// InDir returns the paths of the .xml files in a directory, in name order, leaving out hidden ones.
func InDir(dir string) ([]string, error) {
	entries, err := os.ReadDir(dir)
	if err != nil {
		return nil, fmt.Errorf("MSCCL directory: %w", err)
	}
	var paths []string
	for _, entry := range entries {
		name := entry.Name()
		if !entry.IsDir() && !strings.HasPrefix(name, ".") && strings.EqualFold(filepath.Ext(name), ".xml") {
			paths = append(paths, filepath.Join(dir, name))
		}
	}
	return paths, nil
}

// Fits reports whether the algorithm serves a call whose parts all hold countPerPart elements.
// Placement does not matter.
func (a *Algorithm) Fits(c plan.Collective, ranks, root, countPerPart, elemSize int) bool {
	p := a.Plan
	if c != p.Collective || ranks != len(p.Programs) || c.Rooted() && root != p.Root {
		return false
	}
	if countPerPart <= 0 || countPerPart%p.Programs[0].ChunksPerPart != 0 {
		return false
	}
	overflow, total := bits.Mul64(uint64(countPerPart), uint64(elemSize*sizeFactor(c, ranks)))
	return overflow == 0 && total >= uint64(a.Sizes.Min) && total <= uint64(a.Sizes.Max)
}
