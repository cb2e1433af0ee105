package msccl

import (
	"errors"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"

	"github.com/shoal/shoal/internal/plan"
)

const (
	pairPath = "testdata/allreduce-pair.xml"
	ringPath = "testdata/reducescatter-ring.xml"
)

func contents(t testing.TB, path string) string {
	t.Helper()
	data, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return string(data)
}

func lower(text string) (*plan.Plan, error) {
	f, err := Read(strings.NewReader(text), "test.xml")
	if err != nil {
		return nil, err
	}
	return f.Lower()
}

// edit replaces the first match at or after the given rank's <gpu> element, for each old and new pair.
func edit(text string, rank int, pairs ...string) string {
	start := max(0, strings.Index(text, fmt.Sprintf(`<gpu id="%d"`, rank)))
	for pair := range slices.Chunk(pairs, 2) {
		text = text[:start] + strings.Replace(text[start:], pair[0], pair[1], 1)
	}
	return text
}

func TestPublishedFiles(t *testing.T) {
	paths, err := InDir("../../../../shared/data/msccl")
	if err != nil {
		t.Skipf("the published files are kept outside the repository: %v", err)
	}
	for _, path := range paths {
		f, err := Read(strings.NewReader(contents(t, path)), path)
		if err != nil {
			t.Fatal(err)
		}
		p, err := f.Lower()
		if err != nil {
			t.Fatal(err)
		}
		for rank, program := range p.Programs {
			want := make([]int, f.Ranks)
			for _, s := range f.steps {
				if s.rank == rank && s.sends {
					want[f.blockOf(s).send] += s.count
				}
			}
			if got, _ := program.Traffic(f.Ranks, nil); !slices.Equal(got, want) {
				t.Errorf("%s: rank %d sends %v chunks, but the file says %v", path, rank, got, want)
			}
		}
	}
}

func TestWrongFilesAreRefusedWithTheirPlace(t *testing.T) {
	pair, ring := contents(t, pairPath), contents(t, ringPath)
	for _, test := range []struct {
		text string
		want string // the error, from its line number on
	}{
		{"", "test.xml: it has no <algo>"},
		{pair[:len(pair)/2], "test.xml: XML syntax error"},
		{"<system/>", ":1: found <system>"},
		{pair + pair, "single <algo>"},
		{edit(pair, none, `"allreduce"`, `"custom"`), `:2: coll="custom" is not supported`},
		{edit(pair, none, `"LL"`, `"fast"`), `:2: proto="fast"`},
		{edit(pair, none, `"4096"`, `"8"`), ":2: no size lies between"},
		{edit(pair, none, `inplace="1" outofplace="1"`, `inplace="0" outofplace="0"`), ":2: inplace and outofplace"},
		{edit(pair, none, `ngpus="2"`, `ngpus="3"`), "rank 2: it has no <gpu>"},
		{edit(ring, none, `loop="6"`, `loop="7"`), "must be a multiple of ngpus=3"},
		{edit(pair, 1, `id="1"`, `id="0"`), "rank 0: this <gpu> id is used twice"},
		{edit(pair, 1, `<tb id="1"`, `<tb id="2"`), "rank 1, block 1: it is missing"},
		{edit(pair, 1, `s="1" type="r"`, `s="2" type="r"`), "rank 1, block 0, step 1: it is missing"},
		{edit(pair, 1, `send="0"`, `send="1"`), "rank 1, block 0: send and recv must name another rank"},
		{edit(pair, 1, `send="0"`, `send="-1"`), "rank 1, block 0, step 0: it sends, but"},
		{edit(pair, 1, `"re"`, `"ra"`), `:20: rank 1, block 1, step 1: type="ra" is not supported`},
		{edit(pair, 1, ` cnt="2"`, ``), "rank 1, block 0, step 0: <step> needs the attribute cnt"},
		{edit(pair, 1, `cnt="2"`, `cnt="2" cnt="1"`), "rank 1, block 0, step 0: <step> has cnt twice"},
		{edit(pair, 1, `srcoff="0"`, `srcoff="1"`), "rank 1, block 0, step 0: srcoff=1 with cnt=2 runs past"},
		{edit(pair, 1, `hasdep="1"`, `hasdep="0"`), "rank 1, block 1, step 0: it waits for block 0, step 1, which needs hasdep"},
		{edit(pair, 1, `depid="0"`, `depid="7"`), "rank 1, block 1, step 0: it waits for block 7, step 1, which does not exist"},
		{edit(pair, 1, `cnt="2"`, `cnt="1"`), "rank 0, block 0, step 1: it has cnt=2, but its sender"},
		{edit(pair, 1, `type="s"`, `type="nop"`), "rank 0, block 0, step 1: deadlock: it waits for message 1"},
		{edit(pair, 1, `type="r"`, `type="nop"`), "rank 0, block 0, step 0: it sends message 1"},
		{edit(pair, 1, `depid="-1" deps="-1"`, `depid="0" deps="1"`), "rank 1, block 0, step 0: deadlock"},
		{edit(pair, 1, `depid="0"`, `depid="-1"`), "rank 1, block 1, step 0: race: it shares o[0] with block 0, step 0"},
		{edit(pair, 1, `send="-1"`, `send="0"`, `"cpy"`, `"s"`), "rank 1, block 1, step 0: race: block 0 also uses channel 0"},
		{edit(pair, 1, `"re"`, `"nop"`), "rank 1, block 1, step 0: output chunk 0 lacks the contribution of rank 0"},
		{edit(pair, 1, `"cpy"`, `"nop"`), "rank 1, block 1, step 1: it reads o[0] before anything is written there (found with the call out of place)"},
		{edit(pair, 1, `"re" srcbuf="s"`, `"re" srcbuf="i"`), "rank 1, block 1, step 1: it adds the contribution of rank 1 to chunk 0 twice"},
		{edit(ring, 1, `"rrs" srcbuf="i" srcoff="4"`, `"rrs" srcbuf="i" srcoff="0"`), "rank 1, block 0, step 1: it adds input chunk"},
		{edit(ring, 1, `dstoff="2"`, `dstoff="3"`), "rank 1, block 0, step 2: race: its source and destination overlap"},
		{edit(ring, none, `inplace="1"`, `inplace="0"`), "rank 0: output chunk 0 is never written"},
	} {
		_, err := lower(test.text)
		if _, ok := errors.AsType[*Error](err); !ok || !strings.Contains(err.Error(), test.want) {
			t.Errorf("got %v\nwant %s", err, test.want)
		}
	}
}

type endless struct{}

func (endless) Read(p []byte) (int, error) { return len(p), nil }

func TestLimits(t *testing.T) {
	if _, err := Read(endless{}, "endless"); err == nil || !strings.Contains(err.Error(), "limit of 16 MiB") {
		t.Errorf("an endless file gave %v", err)
	}
	pair := contents(t, pairPath)
	heavy := newSketch(plan.AllReduce, 1, MaxChunks)
	for range MaxChunksMoved/MaxChunks + 1 {
		heavy.local(0, "cpy", "i0", "o0")
	}
	for want, text := range map[string]string{
		"nested deeper":         edit(pair, 0, "<tb", strings.Repeat("<x>", MaxDepth)+"<tb"),
		`ngpus="257"`:           edit(pair, none, `ngpus="2"`, `ngpus="257"`),
		`nchunksperloop="99999`: edit(pair, none, `loop="2"`, `loop="99999999999999999999"`),
		`s_chunks="32769"`:      edit(pair, 0, `s_chunks="2"`, `s_chunks="32769"`),
		`id="216"`:              edit(pair, 0, `<tb id="1"`, `<tb id="216"`),
		`s="256"`:               edit(pair, 0, `<step s="1"`, `<step s="256"`),
		"moves more than":       strings.ReplaceAll(heavy.String(), `cnt="1"`, fmt.Sprintf(`cnt="%d"`, MaxChunks)),
	} {
		if _, err := Read(strings.NewReader(text), "big"); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %s", err, want)
		}
	}
}

func TestFilesAsEditorsSaveThem(t *testing.T) {
	pair := contents(t, pairPath)
	utf16, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().
		String(`<?xml version="1.0" encoding="UTF-16"?>` + pair)
	if err != nil {
		t.Fatal(err)
	}
	for name, text := range map[string]string{
		"byte order mark": "\ufeff" + pair,
		"CRLF":            strings.ReplaceAll(pair, "\n", "\r\n"),
		"UTF-16":          utf16,
		"Latin-1":         `<?xml version="1.0" encoding="ISO-8859-1"?><!-- ` + "\xa9 -->" + pair,
		"other elements":  edit(pair, 0, "<tb", "<note><by/></note><tb"),
	} {
		if p, err := lower(text); err != nil || p.Name != "pair" || p.Programs[0].ChunksPerPart != 2 {
			t.Errorf("%s: got %+v, %v", name, p, err)
		}
	}
}

func TestFits(t *testing.T) {
	pair, err := Open(pairPath)
	if err != nil {
		t.Fatal(err)
	}
	ring, err := Open(ringPath)
	if err != nil {
		t.Fatal(err)
	}
	if pair.Dialect != RCCL || pair.Protocol != plan.LL || ring.Dialect != Microsoft || pair.Digest == ring.Digest {
		t.Errorf("loaded %+v and %+v", pair, ring)
	}
	for _, test := range []struct {
		algorithm    *Algorithm
		collective   plan.Collective
		ranks, count int
		want         bool
	}{
		{pair, plan.AllReduce, 2, 16, true},
		{pair, plan.AllReduce, 2, 14, false},
		{pair, plan.AllReduce, 2, 1024, true},
		{pair, plan.AllReduce, 2, 1026, false},
		{pair, plan.AllReduce, 2, 17, false},
		{pair, plan.AllReduce, 3, 16, false},
		{pair, plan.Reduce, 2, 16, false},
		{pair, plan.AllReduce, 2, 1<<62 + 16, false},
		{ring, plan.ReduceScatter, 3, 0, false},
		{ring, plan.ReduceScatter, 3, microsoftMaxBytes / 12, true},
		{ring, plan.ReduceScatter, 3, microsoftMaxBytes/12 + 2, false},
	} {
		if got := test.algorithm.Fits(test.collective, test.ranks, 1, test.count, 4); got != test.want {
			t.Errorf("%s fits %+v: got %v", test.algorithm.Name, test, got)
		}
	}
}

func TestDialectsReadMaxBytesDifferently(t *testing.T) {
	pair := contents(t, pairPath)
	for want, text := range map[int64]string{
		4096:          pair,
		math.MaxInt64: edit(pair, none, `"4096"`, `"0"`),
		4095:          edit(pair, none, `outofplace="1"`, ``),
	} {
		if f, err := Read(strings.NewReader(text), "test.xml"); err != nil || f.Sizes.Max != want {
			t.Errorf("got %+v, %v, want a maximum of %d", f, err, want)
		}
	}
}

func TestInDirListsOnlyXMLFiles(t *testing.T) {
	dir := t.TempDir()
	for _, name := range []string{"b.xml", "a.XML", "._a.xml", "README"} {
		if err := os.WriteFile(filepath.Join(dir, name), nil, 0o600); err != nil {
			t.Fatal(err)
		}
	}
	want := []string{filepath.Join(dir, "a.XML"), filepath.Join(dir, "b.xml")}
	if got, err := InDir(dir); err != nil || !slices.Equal(got, want) {
		t.Errorf("got %v, %v", got, err)
	}
}

func FuzzRead(f *testing.F) {
	f.Add(contents(f, pairPath))
	f.Add(contents(f, ringPath))
	f.Fuzz(func(t *testing.T, text string) {
		_, err := lower(text)
		if _, ok := errors.AsType[*Error](err); err != nil && (!ok || strings.Contains(err.Error(), "right as written")) {
			t.Fatal(err)
		}
	})
}
