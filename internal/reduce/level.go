package reduce

import "os"

// level is an instruction set. A CPU that has one level has all the lower ones.
type level uint8

// Each architecture numbers its other levels from here, and lists them all in levelNames.
const portable level = 0

func (l level) String() string { return levelNames[l] }

var (
	activeLevel = capLevel(bestLevel(), os.Getenv("SHOAL_SIMD"))
	// movingLevel is for work that memory limits, and arithmetic does not.
	movingLevel = activeLevel.forMoving()
)

// capLevel lowers best to the level named by limit. A name that is no level of this architecture sets no limit.
func capLevel(best level, limit string) level {
	for l := range best {
		if l.String() == limit {
			return l
		}
	}
	return best
}

// Level names the instruction set in use: "avx512", "avx2", "neon" or "portable". It is the best that the
// CPU offers, or the value of SHOAL_SIMD at start-up if that is lower.
func Level() string { return activeLevel.String() }
