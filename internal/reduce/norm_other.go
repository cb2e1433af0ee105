//go:build !amd64 || purego

package reduce

func (level) rowRoutines(t, out Type) rowRoutines { return portableRowRoutines(t, out) }
