package msccl

import (
	"bytes"
	"crypto/sha256"
	"encoding/xml"
	"errors"
	"io"
	"math"
	"slices"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/plan/symbolic"
	"github.com/shoal/shoal/internal/textfile"
)

// microsoftMaxBytes is the default of maxBytes in Microsoft's dialect.
const microsoftMaxBytes = 128 << 20

// nesting lists the elements of the format, outermost first. Others are ignored.
var nesting = []string{"algo", "gpu", "tb", "step"}

// Read parses a file and checks its form. Errors are of type *Error, and call the file name.
func Read(r io.Reader, name string) (*File, error) {
	f := &File{Path: name}
	data, err := textfile.ReadAll(r, MaxFileBytes)
	if err != nil {
		return nil, f.fault(nowhere, "%v", err)
	}
	f.Digest = sha256.Sum256(data)

	text := transform.NewReader(bytes.NewReader(data), unicode.BOMOverride(unicode.UTF8.NewDecoder()))
	decoder := xml.NewDecoder(text)
	// Everything that matters is ASCII, so a declared encoding changes nothing.
	decoder.CharsetReader = func(_ string, decoded io.Reader) (io.Reader, error) { return decoded, nil }
	if err := (&reader{File: f, at: nowhere}).read(decoder); err != nil {
		return nil, err
	}
	if err := f.numberSteps(); err != nil {
		return nil, err
	}
	return f, nil
}

type reader struct {
	*File
	open                   []string // the elements being read, outermost first
	at                     position
	chunks                 [plan.Wire]int // the sizes of the current rank's buffers
	stepsRead, chunksMoved int
}

func (r *reader) read(decoder *xml.Decoder) error {
	for {
		r.at.line, _ = decoder.InputPos()
		token, err := decoder.Token()
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return r.fault(nowhere, "%v", err)
		}
		switch token := token.(type) {
		case xml.StartElement:
			e := &element{StartElement: token}
			if r.enter(e); e.problem != "" {
				return r.fault(r.at, "%s", e.problem)
			}
		case xml.EndElement:
			r.leave()
		}
	}
}

func (r *reader) enter(e *element) {
	depth := len(r.open)
	r.open = append(r.open, e.Name.Local)
	switch {
	case depth >= MaxDepth:
		e.failf("elements are nested deeper than the limit of %d", MaxDepth)
	case depth == 0 && (e.Name.Local != nesting[0] || r.blocks != nil):
		e.failf("found <%s>, but an MSCCL file holds a single <algo>", e.Name.Local)
	case !slices.Contains(nesting, e.Name.Local):
	case depth >= len(nesting) || !slices.Equal(r.open, nesting[:depth+1]):
		e.failf("<%s> is misplaced: nest <algo>, <gpu>, <tb> and <step> in that order", e.Name.Local)
	default:
		[]func(*element){r.algo, r.gpu, r.block, r.step}[depth](e)
	}
}

func (r *reader) leave() {
	r.open = r.open[:len(r.open)-1]
	switch len(r.open) {
	case 1:
		r.at.rank = none
	case 2:
		r.at.block = none
	case 3:
		r.at.step = none
	}
}

func (r *reader) algo(e *element) {
	var err error
	r.Name, _ = e.lookup("name")
	if r.Collective, err = plan.ParseCollective(e.text("coll")); err != nil || r.Collective >= plan.Barrier {
		e.failf("coll=%.40q is not supported: use allreduce, allgather, reducescatter, broadcast, reduce, "+
			"alltoall, gather or scatter", e.text("coll"))
	}
	if r.Protocol, err = plan.ParseProtocol(e.text("proto")); err != nil || r.Protocol == plan.AnyProtocol {
		e.failf("proto=%.40q must be Simple, LL or LL128", e.text("proto"))
	}
	r.Ranks = e.number("ngpus", 1, MaxRanks)
	r.blocks = make([][]*block, r.Ranks)

	chunks, factor := e.number("nchunksperloop", 1, MaxChunks), sizeFactor(r.Collective, r.Ranks)
	if r.ChunksPerPart = chunks / factor; chunks%factor != 0 {
		e.failf("nchunksperloop=%d must be a multiple of ngpus=%d for %s", chunks, r.Ranks, r.Collective)
	}

	r.InPlace = e.flag("inplace")
	r.OutOfPlace = !r.InPlace
	if e.has("outofplace") {
		r.OutOfPlace = e.flag("outofplace")
	}
	if !r.InPlace && !r.OutOfPlace {
		e.failf("inplace and outofplace are both 0: set at least one to 1")
	}
	r.sizeRange(e)
}

func (r *reader) sizeRange(e *element) {
	r.Dialect, r.Sizes = Microsoft, SizeRange{Max: microsoftMaxBytes}
	if e.has("outofplace") && e.has("minBytes") && e.has("maxBytes") {
		r.Dialect = RCCL
	}
	if e.has("minBytes") {
		r.Sizes.Min = e.number64("minBytes", 0, math.MaxInt64)
	}
	if e.has("maxBytes") {
		r.Sizes.Max = e.number64("maxBytes", 0, math.MaxInt64)
	}
	if r.Dialect == Microsoft {
		r.Sizes.Max--
	} else if r.Sizes.Max == 0 {
		r.Sizes.Max = math.MaxInt64
	}
	if r.Sizes.Min > r.Sizes.Max {
		e.failf("no size lies between minBytes and maxBytes: raise maxBytes")
	}
}

func (r *reader) gpu(e *element) {
	rank := e.number("id", 0, r.Ranks-1)
	if e.problem != "" {
		return
	}
	if r.at.rank = rank; r.blocks[rank] != nil {
		e.failf("this <gpu> id is used twice")
	}
	r.blocks[rank] = []*block{}
	call := symbolic.Call{Collective: r.Collective, Ranks: r.Ranks, ChunksPerPart: r.ChunksPerPart}
	r.chunks = [...]int{
		plan.Input:   min(e.number("i_chunks", 0, MaxChunks), call.Chunks(plan.Input)),
		plan.Output:  min(e.number("o_chunks", 0, MaxChunks), call.Chunks(plan.Output)),
		plan.Scratch: e.number("s_chunks", 0, MaxChunks),
	}
}

func (r *reader) block(e *element) {
	id := e.number("id", 0, MaxBlocks-1)
	if e.problem != "" {
		return
	}
	r.at.block = id
	b := &block{
		position: r.at,
		send:     e.number("send", none, r.Ranks-1),
		recv:     e.number("recv", none, r.Ranks-1),
		channel:  e.number("chan", 0, math.MaxInt32),
	}
	if b.send == b.rank || b.recv == b.rank {
		e.failf("send and recv must name another rank, or be -1")
	}
	if !place(&r.blocks[b.rank], id, b) {
		e.failf("this <tb> id is used twice")
	}
}

func (r *reader) step(e *element) {
	id := e.number("s", 0, MaxSteps-1)
	if e.problem != "" {
		return
	}
	r.at.step = id
	s := &step{position: r.at, depBlock: e.number("depid", none, MaxBlocks-1), signals: e.flag("hasdep")}
	if s.depBlock != none {
		s.depStep = e.number("deps", 0, MaxSteps-1)
	}
	var known bool
	if s.action, known = actions[e.text("type")]; !known {
		e.failf("type=%.40q is not supported: use s, r, rcs, rrs, rrc, rrcs, cpy, re or nop", e.text("type"))
	}
	if s.stores || s.sends {
		s.count = e.number("cnt", 1, MaxChunks)
	}
	if s.readsSrc {
		s.src = r.span(e, "src", s.count)
	}
	if s.stores {
		s.dst = r.span(e, "dst", s.count)
	}
	r.stepsRead, r.chunksMoved = r.stepsRead+1, r.chunksMoved+s.count

	switch b := r.blockOf(s); {
	case s.sends && b.send == none:
		e.failf("it sends, but its block has send=-1")
	case s.receives && b.recv == none:
		e.failf("it receives, but its block has recv=-1")
	case !place(&b.steps, id, s):
		e.failf("this step number is used twice")
	case r.stepsRead > MaxTotalSteps:
		e.failf("the file has more than the limit of %d steps", MaxTotalSteps)
	case r.chunksMoved > MaxChunksMoved:
		e.failf("the file moves more than the limit of %d chunks", MaxChunksMoved)
	}
}

// span reads the first of count chunks from the attributes that start with side.
func (r *reader) span(e *element, side string, count int) plan.Ref {
	first := plan.Ref{Place: e.buffer(side + "buf"), Index: e.number(side+"off", 0, MaxChunks)}
	if size := r.chunks[first.Place]; first.Index+count > size {
		e.failf("%soff=%d with cnt=%d runs past the %d chunks of buffer %s", side, first.Index, count, size, e.text(side+"buf"))
	}
	return first
}

// place puts an item at an index, growing the list as needed, and reports whether the index was free.
func place[T any](list *[]*T, index int, item *T) bool {
	for len(*list) <= index {
		*list = append(*list, nil)
	}
	free := (*list)[index] == nil
	(*list)[index] = item
	return free
}

// numberSteps lists the steps in order, and checks that no id is left out.
func (f *File) numberSteps() error {
	if f.blocks == nil {
		return f.fault(nowhere, "it has no <algo> element, so it is not an MSCCL file")
	}
	for rank, blocks := range f.blocks {
		if blocks == nil {
			return f.fault(position{0, rank, none, none}, "it has no <gpu> element, though ngpus=%d", f.Ranks)
		}
		for id, b := range blocks {
			if b == nil {
				return f.fault(position{0, rank, id, none}, "it is missing: number the blocks from 0 without gaps")
			}
			for i, s := range b.steps {
				if s == nil {
					return f.fault(position{b.line, rank, id, i}, "it is missing: number the steps from 0 without gaps")
				}
				s.index, f.steps = len(f.steps), append(f.steps, s)
			}
		}
	}
	return nil
}
