package config

import "time"

// Waiting holds the settings that limit waits for other ranks.
type Waiting struct {
	Timeout     time.Duration // Forever if there is none
	PeerTimeout time.Duration // 0 means never
	WarnAfter   time.Duration // likewise
}

// Forever is a limit that no process lives to see, and that can still be added to a time.
const Forever = 100 * 365 * 24 * time.Hour

var waitingSettings = []setting{
	{
		name: "SHOAL_TIMEOUT", initial: "10m",
		field: bind(duration, func(c *Config) *time.Duration { return &c.Timeout }),
		help: "How long a rank waits for the others, while joining or in a call, before it fails. In Go, a context's deadline comes first. `0` means for ever, " +
			"which is the default under libnccl and MPI. Under PyTorch the default is the group's timeout.",
	},
	{
		name: "SHOAL_PEER_TIMEOUT", initial: "60s",
		field: bind(duration, func(c *Config) *time.Duration { return &c.PeerTimeout }),
		help: "How long a host may be silent before it counts as down or cut off. If you set it, it also applies to a stopped process " +
			"on a host that still answers. `0` means never.",
	},
	{
		name: "SHOAL_WARN_AFTER", initial: "60s",
		field: bind(duration, func(c *Config) *time.Duration { return &c.WarnAfter }),
		help:  "How long a call waits before a warning names [the late ranks](troubleshooting.md#late-ranks). `0` means never.",
	},
}

// GivesUpStopped reports whether PeerTimeout also applies to a process that is stopped, as by a debugger.
func (c *Config) GivesUpStopped() bool { return c.Strict("SHOAL_PEER_TIMEOUT") }

// ProgramsTimeout is what messages call a limit that the program has passed, such as a PyTorch group's.
const ProgramsTimeout = "the timeout that the program set"

// TimeoutOrigin says where Timeout comes from.
func (c *Config) TimeoutOrigin() string {
	switch origin := c.given["SHOAL_TIMEOUT"].Origin; origin {
	case "":
		return c.Spelling("SHOAL_TIMEOUT")
	case programOrigin:
		return ProgramsTimeout
	default:
		return c.Spelling("SHOAL_TIMEOUT") + " in " + origin
	}
}
