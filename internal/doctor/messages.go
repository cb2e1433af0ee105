package doctor

import (
	"regexp"
	"strings"

	"github.com/shoal/shoal/internal/textfile"
)

// message is one entry of an NCCL_DEBUG log. Ranks that share a stream tear each other's lines, so its start may
// be missing, and so may its end, with anything else in that place.
type message struct {
	path    string
	line    int
	process process // zero if the start is missing
	thread  string
	warning bool
	text    string
}

type process struct{ host, pid string }

var (
	marker = regexp.MustCompile(`NCCL (INFO|WARN) `)
	// origin matches what precedes a marker: host:pid:tid [device], and for a warning its source.
	origin = regexp.MustCompile(`([\w.-]+):(\d+):(\d+) \[-?\d+\] (?:\S+:\d+ (?:\(\S+\) )?)?$`)
)

// splitMessages also returns, as messages, the torn ends that say that an init is complete.
func splitMessages(path, text string) (messages []message) {
	text = strings.ReplaceAll(text, "\u00a0", " ") // as copied from a web page
	for number, line := range textfile.Lines(text) {
		if !strings.Contains(line, "NCCL ") && !strings.Contains(line, initComplete) {
			continue
		}
		current, from := message{path: path, line: number}, 0
		end := func(to int) {
			if current.text = strings.TrimSpace(line[from:to]); from > 0 || strings.Contains(current.text, initComplete) {
				messages = append(messages, current)
			}
		}
		for _, at := range marker.FindAllStringSubmatchIndex(line, -1) {
			next, stop := message{path: path, line: number, warning: line[at[2]:at[3]] == "WARN"}, at[0]
			if parts := origin.FindStringSubmatch(line[from:stop]); parts != nil {
				next.process, next.thread = process{parts[1], parts[2]}, parts[3]
				// The host may have swallowed the last word before it, so that text keeps it.
				stop -= len(parts[0]) - len(parts[1])
			}
			end(stop)
			current, from = next, at[1]
		}
		end(len(line))
	}
	return messages
}

// mendHosts repairs the names that a tear has lengthened or cut, from other lines of the same thread.
func mendHosts(messages []message) {
	type thread struct{ pid, tid string }
	seen, overall := map[thread]map[string]bool{}, map[string]int{}
	for _, m := range messages {
		key := thread{m.process.pid, m.thread}
		if seen[key] == nil {
			seen[key] = map[string]bool{}
		}
		seen[key][m.process.host] = true
		overall[m.process.host]++
	}
	for i := range messages {
		p := &messages[i].process
		torn := p.host
		for host := range seen[thread{p.pid, messages[i].thread}] {
			alike := strings.HasSuffix(torn, host) || strings.HasSuffix(host, torn)
			if alike && overall[host] > max(2*overall[torn], overall[p.host]) {
				p.host = host
			}
		}
	}
}
