package config

import (
	"encoding/binary"
	"math"
	"net"
	"net/netip"
	"strconv"
	"strings"
)

// item is a name of one of NCCL's lists, with the port that followed it.
type item struct {
	name string
	port int
}

const anyPort = -1

// splitItems reads "name:port:more,name", and passes over items that have no name.
func splitItems(list string) (items []item) {
	for entry := range strings.SplitSeq(list, ",") {
		fields, port := strings.Split(entry, ":"), anyPort
		if len(fields) > 1 && fields[1] != "" {
			port = atoi(fields[1])
		}
		if fields[0] != "" {
			items = append(items, item{fields[0], port})
		}
	}
	return items
}

// rewriteFilter writes a list of devices as NCCL understands it. To NCCL a blank, or a mark after the first name, is
// part of a name, which then matches nothing.
func rewriteFilter(text string, write func(item) string) string {
	list := strings.TrimPrefix(strings.TrimPrefix(text, "^"), "=")
	var kept []string
	for _, i := range splitItems(list) {
		if !strings.ContainsAny(i.name, "^= \t") {
			kept = append(kept, write(i))
		}
	}
	if kept == nil {
		return ""
	}
	return strings.TrimSuffix(text, list) + strings.Join(kept, ",")
}

// advising returns the meaning, with the advice only if that differs from the text. A stray separator at the end does not
// count.
func advising(text, meant, advice string) (string, string) {
	if meant != "" && meant == strings.TrimRight(text, ",;") {
		return meant, ""
	}
	return meant, advice
}

func readInterfaces(text string) (meant, advice string) {
	if len(text) == 1 {
		return "", "write at least two characters, as in eth"
	}
	return advising(text, rewriteFilter(text, func(i item) string { return i.name }),
		"write [^][=]name,name, without blanks or colons; ^ and = come once, at the start")
}

func readAdapters(text string) (meant, advice string) {
	meant = rewriteFilter(text, func(i item) string {
		if i.port == anyPort {
			return i.name
		}
		return i.name + ":" + strconv.Itoa(i.port)
	})
	// The rail and the plane that may follow a port are not odd, though Shoal has no use for them.
	entries := strings.Split(text, ",")
	for i, entry := range entries {
		fields := strings.Split(entry, ":")
		entries[i] = strings.TrimSuffix(strings.Join(fields[:min(2, len(fields))], ":"), ":")
	}
	return advising(strings.Join(entries, ","), meant, "write [^][=]adapter[:port],..., without blanks; ^ and = come once, at the start")
}

// readChoices drops what NCCL passes over in a list of algorithms or protocols: empty parts, and all after an entry's
// second part. An entry that names nothing leaves the choice open.
func readChoices(text string) (meant, advice string) {
	var entries []string
	for _, entry := range splitList(text, ";") {
		parts := splitList(entry, ":")
		if len(parts) == 0 {
			continue
		}
		written := strings.Count(entry, ":") + 1
		parts = parts[:min(2, len(parts))]
		if names := &parts[len(parts)-1]; splitList(strings.TrimPrefix(*names, "^"), ",") == nil {
			*names, written = "auto", 0
		}
		if entries = append(entries, strings.Join(parts, ":")); written != len(parts) {
			advice = writeChoices
		}
	}
	switch {
	case entries == nil:
		return "", writeChoices
	case advice == "":
		return text, ""
	}
	return strings.Join(entries, ";"), advice
}

const writeChoices = "write [collective:][^]name,name, with ; between entries"

func readCommID(text string) (meant, advice string) {
	var place item
	if bracketed, ok := strings.CutPrefix(text, "["); ok {
		host, rest, closed := strings.Cut(bracketed, "]")
		if !closed || rest == "" {
			return text, ""
		}
		place = item{host, atoi(rest[1:])}
	} else if items := splitItems(text); items != nil {
		place = item{dottedQuad(items[0].name), items[0].port}
	} else {
		return text, ""
	}
	// NCCL keeps 16 bits of the port, so none means 65535. With 0, no other process could find the rendezvous.
	port := place.port & math.MaxUint16
	if port == 0 {
		return "", writeHostAndPort
	}
	return advising(text, net.JoinHostPort(place.name, strconv.Itoa(port)), writeHostAndPort)
}

// dottedQuad spells out the short, octal and hexadecimal IPv4 addresses that C's resolver takes and Go's does not.
func dottedQuad(host string) string {
	var address int64
	parts := strings.Split(host, ".")
	for i, part := range parts {
		bits, shift := 8, 24-8*i
		if i == len(parts)-1 {
			bits, shift = 32-8*i, 0
		}
		n := strtoll(part).value
		if len(parts) > 4 || part == "" || anyBasePrefix.FindString(part) != part || n>>bits != 0 {
			return host
		}
		address |= n << shift
	}
	return netip.AddrFrom4([4]byte(binary.BigEndian.AppendUint32(nil, uint32(address)))).String()
}
