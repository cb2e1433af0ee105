package emulator

// Host stands for pinned host memory in Traffic.
const Host = -1

// Traffic counts the bytes that kernels have moved with the functions of platform.cuh, flags and polling included.
// Plain C++ accesses and Copy are not counted.
type Traffic struct{ Stored, Loaded int }

// Traffic returns what the kernels of a device have moved to and from the memory of a device, or of Host.
func (e *Emulator) Traffic(from, to int) (t Traffic) {
	e.withMachine(func(m *machine) {
		source, target := e.devices[from].ordinal, ownerHost
		if to != Host {
			target = e.devices[to].owner()
		}
		t = m.traffic(source, target)
	})
	return t
}

// ResidentBlocks returns the number of blocks that have started on a device and not ended.
func (e *Emulator) ResidentBlocks(ordinal int) (blocks int) {
	e.withMachine(func(m *machine) { blocks = m.residentBlocks(e.devices[ordinal].ordinal) })
	return blocks
}

// TakeWidestLaunch returns the most blocks of any kernel that a device has been given since it was last asked.
func (e *Emulator) TakeWidestLaunch(ordinal int) (blocks int) {
	e.withMachine(func(*machine) { blocks, e.devices[ordinal].widestLaunch = e.devices[ordinal].widestLaunch, 0 })
	return blocks
}
