package plugin

import (
	"context"
	"fmt"
	"log/slog"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/ebitengine/purego"

	"github.com/shoal/shoal/internal/dl"
)

// destination serves the whole process, because the logger that plugins call has no context.
var destination atomic.Pointer[slog.Logger]

// logger returns the address of a function that stands in for NCCL's variadic one. On Linux, variadic
// arguments travel as ordinary ones do, so it declares more than a message is likely to have and uses as
// many as the format names. The others hold whatever was in the registers and on the caller's stack.
var logger = sync.OnceValue(func() uintptr {
	return purego.NewCallback(func(
		number int32, _, _, _, format uintptr,
		f0, f1, f2, f3, f4, f5, f6, f7 float64,
		w0, w1, w2, w3, w4, w5, w6, w7, w8, w9, w10, w11, w12, w13, w14, w15 uintptr,
	) {
		log, level := destination.Load(), levelOf(number)
		if ctx := context.Background(); log.Enabled(ctx, level) {
			a := arguments{
				words:  []uintptr{w0, w1, w2, w3, w4, w5, w6, w7, w8, w9, w10, w11, w12, w13, w14, w15},
				floats: []float64{f0, f1, f2, f3, f4, f5, f6, f7},
			}
			log.Log(ctx, level, strings.TrimSpace(conversion.ReplaceAllStringFunc(dl.String(format), a.convert)))
		}
	})
})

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
