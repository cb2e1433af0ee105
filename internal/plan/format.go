package plan

import (
	"fmt"
	"strings"
)

var placeNames = []string{"in", "out", "scratch", "rank", "residual"}

func (p Place) String() string { return nameOf("place", placeNames, p) }

// String spells a chunk as "in[2]" and a link as "rank 2".
func (r Ref) String() string {
	if r.Place == Wire {
		return fmt.Sprintf("%s %d", r.Place, r.Index)
	}
	return fmt.Sprintf("%s[%d]", r.Place, r.Index)
}

// String spells a move as "rank 0 + in[2] -> out[2], rank 3 (final)".
func (m Move) String() string {
	text := joinRefs(m.From, " + ") + " -> " + joinRefs(m.To, ", ")
	if m.Final {
		text += " (final)"
	}
	return text
}

func joinRefs(list []Ref, separator string) string {
	names := make([]string, len(list))
	for i, ref := range list {
		names[i] = ref.String()
	}
	return strings.Join(names, separator)
}
