package fpenv

const (
	standard State = 0
	control        = ^State(0)
)

func load() State

func store(state State)
