//go:build !amd64 && !arm64

package fpenv

const standard, control State = 0, 0

func load() State { return standard }

func store(State) {}
