package doctor

import (
	"cmp"
	"iter"
	"regexp"
	"slices"
	"strings"

	"github.com/shoal/shoal/internal/textfile"
)

// message is one entry of an NCCL_DEBUG log. Ranks that share a stream tear each other's lines, so its start may
// be missing, and so may its end, with anything else in that place.
type message struct {
	path    string
	line    int
	thread  // zero if the start is missing
	warning bool
	text    string
}

type process struct{ host, pid string }

type thread struct {
	process process
	tid     string
}

// maxHostBytes is the longest name that Linux gives a host.
const maxHostBytes = 64

var (
	marker = regexp.MustCompile(`NCCL (INFO|WARN) `)
	// source matches what precedes a marker: host:pid:tid [device], and for a warning its source.
	source = regexp.MustCompile(`([\w.-]+):(\d+):(\d+) \[-?\d+\] (?:\S+:\d+ (?:\(\S+\) )?)?$`)
)

// splitMessages also yields, as messages, the torn ends that say that an init is complete.
func splitMessages(path string, number int, line string) iter.Seq[message] {
	return func(yield func(message) bool) {
		line := strings.ReplaceAll(line, "\u00a0", " ") // as copied from a web page
		current, marked := message{path: path, line: number}, false
		end := func(text string) bool {
			if !marked && !strings.Contains(text, initComplete) {
				return true
			}
			current.text = strings.Clone(strings.TrimSpace(text))
			return yield(current)
		}
		for at := marker.FindStringIndex(line); at != nil; at = marker.FindStringIndex(line) {
			from, text := cutOrigin(line[:at[0]])
			if !end(text) {
				return
			}
			current.thread, current.warning = from, strings.HasSuffix(line[:at[1]], "WARN ")
			line, marked = line[at[1]:], true
		}
		end(line)
	}
}

// cutOrigin parts what precedes a marker into the thread that it names and the text before that.
func cutOrigin(text string) (thread, string) {
	// The pattern is slow, so it starts at the word before the device.
	device := max(0, strings.LastIndex(text, " ["))
	parts := source.FindStringSubmatch(text[strings.LastIndexByte(text[:device], ' ')+1:])
	if parts == nil {
		return thread{}, text
	}
	// The host may have swallowed the last word before it, so that text keeps it, and the name's end is what counts.
	host := parts[1][max(0, len(parts[1])-maxHostBytes):]
	return thread{process{strings.Clone(host), textfile.Keep(parts[2])}, textfile.Keep(parts[3])}, text[:len(text)-len(parts[0])+len(parts[1])]
}

// kept returns the message with only as much text as quote shows.
func (m message) kept() message {
	m.text = textfile.Keep(m.text)
	return m
}

// mendHosts repairs the names that a tear has lengthened or cut, from other lines of the same thread.
func mendHosts(messages []message) {
	type ids struct{ pid, tid string }
	counts := map[thread]int{}
	for _, m := range messages {
		counts[m.thread]++
	}
	hosts, overall := map[ids][]string{}, map[string]int{}
	for t, count := range counts {
		key := ids{t.process.pid, t.tid}
		hosts[key] = append(hosts[key], t.process.host)
		overall[t.process.host] += count
	}
	mended := map[thread]string{}
	for key, names := range hosts {
		slices.SortFunc(names, func(a, b string) int { return cmp.Or(overall[b]-overall[a], cmp.Compare(a, b)) })
		for _, torn := range names {
			for _, host := range names {
				if overall[host] <= 2*overall[torn] {
					break
				}
				if strings.HasSuffix(torn, host) || strings.HasSuffix(host, torn) {
					mended[thread{process{torn, key.pid}, key.tid}] = host
					break
				}
			}
		}
	}
	for i := range messages {
		if host, torn := mended[messages[i].thread]; torn {
			messages[i].process.host = host
		}
	}
}
