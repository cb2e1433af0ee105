// Package selection reads MPICH's JSON selection file, for the all-reduces that it gives to a CCL.
//
// A file is nested objects whose keys are tests. The first test that holds is entered, and never left again.
package selection

import (
	"bytes"
	"fmt"
	"hash/fnv"
	"slices"
	"strings"

	"github.com/tailscale/hujson"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/shoal/shoal/internal/textfile"
)

// The limits of a file. That on objects keeps deep nesting from overflowing the parser's stack.
const (
	maxFileBytes = 1 << 20
	maxObjects   = 20_000
)

const (
	allReduceKey = "collective=allreduce"
	offloadKey   = "algorithm=MPIR_Allreduce_intra_ccl"
)

// inPlaceOfOffload suits every call that can come to MPICH where the file names the offload.
const inPlaceOfOffload = `{
	"is_op_built_in=no": {"algorithm=MPIR_Allreduce_intra_recursive_doubling": {}},
	"avg_msg_size<=8": {"algorithm=MPIR_Allreduce_intra_recursive_doubling": {}},
	"count<pow2": {"algorithm=MPIR_Allreduce_intra_recursive_doubling": {}},
	"count=any": {"algorithm=MPIR_Allreduce_intra_reduce_scatter_allgather": {}}}`

// File is a selection file that has been checked.
type File struct {
	// Digest is equal for files with the same keys.
	Digest uint64
	// ForMPICH is the file without the offload, on which MPICH would recurse. It is nil if the file covers
	// only all-reduce, because MPICH would then fail an assertion in other collectives.
	ForMPICH []byte

	root node
}

type node struct {
	offload  bool
	branches []branch
}

type branch struct {
	holds test
	node
}

// Selects reports whether the file gives a call to the CCL. One that it has no leaf for stays with the MPI.
func (f *File) Selects(c Call) bool {
	for at := f.root; ; {
		next := slices.IndexFunc(at.branches, func(b branch) bool { return b.holds(c) })
		if next < 0 {
			return at.offload
		}
		at = at.branches[next].node
	}
}

// Read reads and checks a file.
func Read(path string) (file *File, err error) {
	text, err := textfile.ReadBytes(path, maxFileBytes)
	if err != nil {
		return nil, fmt.Errorf("cannot read the file that MPIR_CVAR_COLL_SELECTION_TUNING_JSON_FILE names: %w", err)
	}
	if file, err = parse(text); err != nil {
		return nil, fmt.Errorf("selection file %s: %w", path, err)
	}
	return file, nil
}

func parse(text []byte) (*File, error) {
	text, _, err := transform.Bytes(unicode.BOMOverride(transform.Nop), text)
	if err != nil {
		return nil, err
	}
	if bytes.Count(text, []byte("{"))+bytes.Count(text, []byte("[")) > maxObjects {
		return nil, fmt.Errorf("it has more than the limit of %d objects: check that it is the right file, or shorten it", maxObjects)
	}
	// MPICH's parser also takes comments and trailing commas.
	document, err := hujson.Parse(text)
	if err != nil {
		return nil, fmt.Errorf("it is not JSON: %s", strings.TrimPrefix(err.Error(), "hujson: "))
	}
	root, err := source(text).compile(&document)
	if err != nil {
		return nil, err
	}
	file, digest := &File{root: root}, fnv.New64a()
	document.Minimize()
	digest.Write(document.Pack())
	file.Digest = digest.Sum64()
	if coversOthers(document.Value.(*hujson.Object)) {
		removeOffload(&document)
		file.ForMPICH = document.Pack()
	}
	return file, nil
}

func keyOf(m hujson.ObjectMember) string {
	return strings.ReplaceAll(m.Name.Value.(hujson.Literal).String(), " ", "")
}

func coversOthers(top *hujson.Object) bool {
	return slices.ContainsFunc(top.Members, func(m hujson.ObjectMember) bool { return keyOf(m) != allReduceKey })
}

func removeOffload(document *hujson.Value) {
	replacement, _ := hujson.Parse([]byte(inPlaceOfOffload))
	for value := range document.All() {
		object, ok := value.Value.(*hujson.Object)
		if ok && slices.ContainsFunc(object.Members, func(m hujson.ObjectMember) bool { return keyOf(m) == offloadKey }) {
			value.Value = replacement.Value
		}
	}
}

// source is a file's text, for the line numbers in errors.
type source []byte

func (s source) errorAt(v *hujson.Value, format string, arguments ...any) error {
	return fmt.Errorf("line %d: %w", 1+bytes.Count(s[:v.StartOffset], []byte("\n")), fmt.Errorf(format, arguments...))
}

func (s source) members(v *hujson.Value) ([]hujson.ObjectMember, error) {
	object, ok := v.Value.(*hujson.Object)
	if !ok {
		return nil, s.errorAt(v, `every value must be an object, as in {"%s": {"%s": {}}}`, allReduceKey, offloadKey)
	}
	return object.Members, nil
}

func (s source) compile(v *hujson.Value) (n node, err error) {
	members, err := s.members(v)
	if err != nil {
		return n, err
	}
	if len(members) == 0 {
		return n, s.errorAt(v, `an object is empty; give it tests, or a leaf such as "%s": {}`, offloadKey)
	}
	seen := map[string]bool{}
	for i, m := range members {
		key := keyOf(m)
		switch {
		case seen[key]:
			return n, s.errorAt(&m.Name, "%q appears twice in one object; merge the two", key)
		case strings.HasPrefix(key, "algorithm=") && len(members) > 1:
			return n, s.errorAt(&m.Name, `%q must be alone in its object; put it under "any"`, key)
		case strings.HasPrefix(key, "algorithm="):
			return node{offload: key == offloadKey}, s.checkLeaf(m)
		case isAny(key) && i < len(members)-1:
			return n, s.errorAt(&m.Name, "%q always holds, so it must come last", key)
		}
		seen[key] = true
		if isOtherCollective(key) {
			continue // MPICH's to judge
		}
		var b branch
		if b.holds, err = parseTest(key); err != nil {
			return n, s.errorAt(&m.Name, "%w", err)
		}
		if b.node, err = s.compile(&m.Value); err != nil {
			return n, err
		}
		n.branches = append(n.branches, b)
	}
	return n, nil
}

func (s source) checkLeaf(leaf hujson.ObjectMember) error {
	key := keyOf(leaf)
	if key != offloadKey {
		if strings.Contains(strings.ToLower(key), "ccl") {
			return s.errorAt(&leaf.Name, "%q is unknown; write %q", key, offloadKey)
		}
		return nil
	}
	parameters, err := s.members(&leaf.Value)
	for _, m := range parameters {
		if !slices.Contains([]string{"ccl=auto", "ccl=nccl", "ccl=rccl", "ccl=shoal"}, keyOf(m)) {
			return s.errorAt(&m.Name, "%q is unknown; write ccl= and one of auto, nccl, rccl, shoal", keyOf(m))
		}
	}
	return err
}
