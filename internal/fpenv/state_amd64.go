package fpenv

const (
	standard State = 0x1f80
	// control leaves out the flags, which only record what has happened.
	control = ^State(0x3f)
)

func load() State

func store(state State)
