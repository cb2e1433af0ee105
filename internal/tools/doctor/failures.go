package doctor

import (
	"cmp"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"

	"github.com/shoal/shoal/internal/textfile"
)

// maxPeers bounds the addresses that one kind of failure counts.
const maxPeers = 4096

var (
	// ownAddress is how a process says where it listens, and peerAddress how an error names the other end.
	ownAddress  = regexp.MustCompile(`^(?:Bootstrap ?: Using|NET/IB : Using .*OOB|NET/Socket : Using) (?:\[\d+\])?[\w.-]+:([\da-fA-F:.]+)\S*<\d+>`)
	peerAddress = regexp.MustCompile(`(?:peer|to|from) ([\w:.-]+)(?:%[\w.-]+)?<\d+>`)
	adapterName = regexp.MustCompile(`\b(?:hca|dev) ([\w.-]+)`)
)

// failure is the first line of one kind of error, and what the later ones add.
type failure struct {
	first message
	count int
	peers map[string]int
}

// failures holds the errors of a job, by their index in explanations.
type failures struct {
	seen   map[int]*failure
	hostAt map[string]string // by address
}

// learn notes which host has which address, if the message says so.
func (f *failures) learn(m message) {
	if m.process.host == "" || !strings.Contains(m.text, " Using ") {
		return
	}
	if parts := ownAddress.FindStringSubmatch(m.text); parts != nil {
		f.hostAt[textfile.Keep(parts[1])] = m.process.host
	}
}

// take reports whether a warning, or a line of other output, is a known error.
func (f *failures) take(m message) bool {
	kind := slices.IndexFunc(explanations, func(e explanation) bool { return e.matches(m.text) })
	if kind < 0 {
		return false
	}
	if f.seen[kind] == nil {
		m.text = strings.Clone(m.text[:min(len(m.text), quotedBytes)])
		f.seen[kind] = &failure{first: m, peers: map[string]int{}}
	}
	seen := f.seen[kind]
	seen.count++
	if peer := peerAddress.FindStringSubmatch(m.text); peer != nil && len(seen.peers) < maxPeers {
		seen.peers[textfile.Keep(peer[1])]++
	}
	return true
}

func (f *failures) name(address string) string {
	if host := f.hostAt[address]; host != "" {
		return fmt.Sprintf("%s (%s)", host, address)
	}
	return address
}

// checkFailures makes problems of the errors that are nearest to the cause, and notes of those that follow from them.
func (r *Report) checkFailures(f *failures) {
	kinds := slices.SortedFunc(maps.Keys(f.seen), func(a, b int) int {
		return cmp.Or(cmp.Compare(explanations[a].stage, explanations[b].stage), earlier(f.seen[a].first, f.seen[b].first), a-b)
	})
	for _, kind := range kinds {
		e, severity := explanations[kind], Problem
		if e.stage > explanations[kinds[0]].stage {
			severity = Note
		}
		r.Add(severity, e.check, f.describe(f.seen[kind], e.meaning), e.fix)
	}
}

func (f *failures) describe(seen *failure, meaning string) string {
	m, text := seen.first, meaning
	here := "the process that logged it"
	if m.process.host != "" {
		here = m.process.host + ":" + m.process.pid
	}
	if adapter := adapterName.FindStringSubmatch(m.text); adapter != nil {
		here += " (adapter " + adapter[1] + ")"
	}
	if peer := peerAddress.FindStringSubmatch(m.text); peer != nil {
		text += fmt.Sprintf(", between %s and %s", here, f.name(peer[1]))
	} else if m.process.host != "" {
		text += ", in " + here
	}
	text += fmt.Sprintf("; %s:%d says %q", m.path, m.line, m.text)
	if seen.count == 1 {
		return text
	}
	text += fmt.Sprintf("; %d lines have this error", seen.count)
	if len(seen.peers) > 0 {
		most := slices.MaxFunc(slices.Sorted(maps.Keys(seen.peers)), func(a, b string) int { return seen.peers[a] - seen.peers[b] })
		text += fmt.Sprintf(", and %d of them name %s", seen.peers[most], f.name(most))
	}
	return text
}
