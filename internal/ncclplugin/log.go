package ncclplugin

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ebitengine/purego"
	"golang.org/x/sys/unix"

	"github.com/shoal/shoal/internal/dl"
)

// Log is where one kind of plugin logs. It serves the whole process, because the function that plugins call has no context.
type Log struct {
	once        sync.Once
	function    uintptr
	destination atomic.Pointer[slog.Logger]

	mu sync.Mutex
	// latest is the last warning on any thread that is not hushed.
	latest warning
	hushed map[int]*thread // by id
}

type warning struct {
	text string
	at   time.Time
}

type thread struct {
	hushes int
	latest warning
}

// To sends what is logged from now on to the logger, and returns the address of the function that plugins call.
func (l *Log) To(log *slog.Logger) uintptr {
	l.destination.Store(log)
	l.once.Do(func() { l.function = purego.NewCallback(l.printf) })
	return l.function
}

// WarningSince returns the calling thread's latest warning, or else that of the plugin's own threads, or "" if those are
// older. A plugin's result codes say little without it.
func (l *Log) WarningSince(start time.Time) string {
	l.mu.Lock()
	defer l.mu.Unlock()
	if t := l.hushed[unix.Gettid()]; t != nil && !t.latest.at.Before(start) {
		return t.latest.text
	}
	if !l.latest.at.Before(start) {
		return l.latest.text
	}
	return ""
}

// Hush logs the warnings on the calling thread, which must be locked, as information until its result is called. It is
// for a caller that quotes them in its errors, and knows which errors matter.
func (l *Log) Hush() (end func()) {
	id := unix.Gettid()
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.hushed == nil {
		l.hushed = map[int]*thread{}
	}
	l.hushed[id] = cmp.Or(l.hushed[id], new(thread))
	l.hushed[id].hushes++
	return func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		if l.hushed[id].hushes--; l.hushed[id].hushes == 0 {
			delete(l.hushed, id)
		}
	}
}

// keep returns the level at which to log a warning.
func (l *Log) keep(text string) slog.Level {
	l.mu.Lock()
	defer l.mu.Unlock()
	if t := l.hushed[unix.Gettid()]; t != nil {
		t.latest = warning{text, time.Now()}
		return slog.LevelInfo
	}
	l.latest = warning{text, time.Now()}
	return slog.LevelWarn
}

// printf stands in for NCCL's variadic logger. On Linux, variadic arguments travel as ordinary ones do, so it
// declares more than a message is likely to have and uses as many as the format names. The others hold whatever was
// in the registers and on the caller's stack.
func (l *Log) printf(
	number int32, _, _, _, format uintptr,
	f0, f1, f2, f3, f4, f5, f6, f7 float64,
	w0, w1, w2, w3, w4, w5, w6, w7, w8, w9, w10, w11, w12, w13, w14, w15 uintptr,
) {
	ctx, log, level := context.Background(), l.destination.Load(), levelOf(number)
	if level < slog.LevelWarn && !log.Enabled(ctx, level) {
		return
	}
	a := arguments{
		words:  []uintptr{w0, w1, w2, w3, w4, w5, w6, w7, w8, w9, w10, w11, w12, w13, w14, w15},
		floats: []float64{f0, f1, f2, f3, f4, f5, f6, f7},
	}
	text := strings.TrimSpace(conversion.ReplaceAllStringFunc(dl.String(format), a.convert))
	if level == slog.LevelWarn {
		level = l.keep(text)
	}
	log.Log(ctx, level, text)
}

// levelOf serves both numberings: info is 3 in NCCL, and 4 in newer versions of RCCL.
func levelOf(number int32) slog.Level {
	switch {
	case number <= 2:
		return slog.LevelWarn
	case number <= 4:
		return slog.LevelInfo
	}
	return slog.LevelDebug
}

// conversion matches one of printf's: its flags, width and precision; its length; its letter.
var conversion = regexp.MustCompile(`%([-+ #0]*(?:\d{1,3}|\*)?(?:\.(?:\*|\d{0,3}))?)([hlzjtq]*)([^\d*hlzjtq]|)`)

// arguments are those of a printf that have not been used.
type arguments struct {
	words  []uintptr
	floats []float64
}

// convert formats the next argument. From the first conversion that it cannot follow, it leaves the text
// as it is, because a later %s could take a number for an address.
func (a *arguments) convert(text string) string {
	m := conversion.FindStringSubmatch(text)
	options, wide, letter := m[1], strings.ContainsAny(m[2], "lzjtq"), m[3]
	if letter == "%" {
		return letter
	}
	if !strings.ContainsAny(letter, "diuoxXcspeEfFgG") || wide && letter == "s" ||
		len(a.words) <= strings.Count(options, "*") || len(a.floats) == 0 {
		*a = arguments{}
		return text
	}
	for strings.Contains(options, "*") {
		options = strings.Replace(options, "*", strconv.Itoa(min(max(int(int32(a.words[0])), 0), 999)), 1)
		a.words = a.words[1:]
	}
	if strings.ContainsAny(letter, "eEfFgG") {
		value := a.floats[0]
		a.floats = a.floats[1:]
		return fmt.Sprintf("%"+options+letter, value)
	}
	word := a.words[0]
	a.words = a.words[1:]
	signed, unsigned := int64(word), uint64(word)
	if !wide { // the upper half is not set
		signed, unsigned = int64(int32(word)), uint64(uint32(word))
	}
	switch letter {
	case "s":
		return fmt.Sprintf("%"+options+"s", dl.String(word))
	case "p":
		return fmt.Sprintf("%#x", word)
	case "d", "i":
		return fmt.Sprintf("%"+options+"d", signed)
	case "u":
		letter = "d"
	}
	return fmt.Sprintf("%"+options+letter, unsigned)
}
