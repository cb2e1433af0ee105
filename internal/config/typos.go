package config

import (
	"cmp"
	_ "embed"
	"maps"
	"regexp"
	"slices"
	"strings"
	"sync"
)

//go:embed foreign.txt
var foreignText string

var foreignStems = sync.OnceValue(func() []string {
	_, names, _ := strings.Cut(foreignText, "\n")
	return strings.Fields(names)
})

var ownNames = sync.OnceValue(func() []string { return slices.Sorted(maps.Keys(settingsBySpelling())) })

// cutLibrary removes the prefix that makes a variable our business.
func cutLibrary(name string) (stem string, related bool) {
	library, stem, _ := strings.Cut(name, "_")
	return stem, library == "SHOAL" || library == "NCCL" || library == "RCCL"
}

// otherLibrary matches HCCL_ALGO, CCL_DEBUG and their like, which belong to other vendors.
var otherLibrary = regexp.MustCompile(`^[A-Z]?CCL_`)

// longForms are what people write for names that NCCL cuts short.
var longForms = map[string]string{"ALGORITHM": "ALGO", "PROTOCOL": "PROTO", "SOCKET_INTERFACE": "SOCKET_IFNAME"}

// likelyMeant returns the variable of which an unknown one seems to be a misspelling, or "".
func likelyMeant(name string) string {
	stem, related := cutLibrary(name)
	if !related {
		if otherLibrary.MatchString(name) {
			return ""
		}
		return nearest(strings.ToUpper(name), ownNames(), 1)
	}
	prefix := strings.TrimSuffix(name, stem)
	if _, ours := settingsBySpelling()["SHOAL_"+stem]; ours || prefix != "SHOAL_" && slices.Contains(foreignStems(), stem) {
		return ""
	}
	for _, library := range []string{"NCCL_", "RCCL_"} { // the right name with the wrong prefix
		if s, ours := settingsBySpelling()[library+stem]; ours {
			return s.name
		}
	}
	var stems []string
	for _, own := range ownNames() {
		if ownStem, ok := strings.CutPrefix(own, prefix); ok {
			stems = append(stems, ownStem)
		}
	}
	if prefix != "SHOAL_" {
		stems = append(stems, foreignStems()...)
	}
	stem = strings.ToUpper(stem)
	if meant := cmp.Or(longForms[stem], nearest(stem, stems, min(2, 1+len(stem)/5))); meant != "" {
		return prefix + meant
	}
	return ""
}

// nearest returns the first of the closest candidates within so many edits. Words in another order count as one edit.
func nearest(name string, candidates []string, edits int) (best string) {
	words := func(name string) []string { return slices.Sorted(strings.SplitSeq(name, "_")) }
	for _, candidate := range candidates {
		if len(candidate) > len(name)+edits || len(name) > len(candidate)+edits {
			continue
		}
		distance := editDistance(name, candidate)
		if len(name) == len(candidate) && slices.Equal(words(name), words(candidate)) {
			distance = min(distance, 1)
		}
		if distance <= edits {
			best, edits = candidate, distance-1
		}
	}
	return best
}

// editDistance counts insertions, deletions, replacements and swaps of neighbours.
func editDistance(a, b string) int {
	older, old, row := make([]int, len(b)+1), make([]int, len(b)+1), make([]int, len(b)+1)
	for j := range row {
		row[j] = j
	}
	for i := range len(a) {
		older, old, row = old, row, older
		row[0] = i + 1
		for j := range len(b) {
			replace := old[j]
			if a[i] != b[j] {
				replace++
			}
			row[j+1] = min(replace, old[j+1]+1, row[j]+1)
			if i > 0 && j > 0 && a[i] == b[j-1] && a[i-1] == b[j] {
				row[j+1] = min(row[j+1], older[j-1]+1)
			}
		}
	}
	return row[len(b)]
}
