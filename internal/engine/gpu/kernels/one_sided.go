package kernels

import "github.com/shoal/shoal/internal/device/driver"

// The limits of the one-sided kernels.
const (
	SingleAccessCapacity = 3
	FewAccessCapacity    = 24
	ManyAccessCapacity   = 120
	WordOpCapacity       = 64
	// TilePacks is how many packs each lane of a warp moves in one tile of a put.
	TilePacks = 8
)

// Access is a put, or some signals, or a wait for some.
type Access struct {
	// For signals and waits, Own is this rank's count of those that it has sent or taken, and Target the counter that the
	// receiver polls.
	Own, Target driver.Ptr `c:"char*"`
	// Amount counts bytes or signals.
	Amount uint64
	// EndTile counts the tiles of a put and of those before it.
	EndTile, Rank uint32
}

// AccessState is what the one-sided kernels keep on the device, apart from their counts.
type AccessState struct {
	// Finished counts the blocks that have made their puts, and is zero between launches.
	Finished uint32
	// Taken says, to the later launches of one wait, that it is over.
	Taken uint32
}

// Accesses starts the argument of the one-sided kernels. A list of puts, then signals, then waits follows.
type Accesses struct {
	Comm   `c:"comm"`
	Launch Launch
	State  driver.Ptr `c:"AccessState*"`
	// Receipt is zero, or where the kernel stores Number as its last act.
	Receipt                 driver.Ptr `c:"u64*"`
	Number                  uint64
	Puts, Signals, Waits, _ uint32
}

// SingleAccesses has room for one put, its signal and one wait. A launch takes longer the larger its argument is.
type SingleAccesses struct {
	Accesses `c:"all"`
	List     [SingleAccessCapacity]Access
}

// FewAccesses has room for those three with each of eight ranks.
type FewAccesses struct {
	Accesses `c:"all"`
	List     [FewAccessCapacity]Access
}

// ManyAccesses is as large as an argument can be.
type ManyAccesses struct {
	Accesses `c:"all"`
	List     [ManyAccessCapacity]Access
}

// WordOps is the argument of OneSided.Words.
type WordOps struct {
	Count uint64
	List  [WordOpCapacity]driver.WordOp
}

// OneSided is the kernels of a communicator that has windows.
type OneSided struct {
	Single, Few, Many driver.Kernel
	// Words stands in, with one thread, for a driver.WordOperator.
	Words driver.Kernel
}

// OneSidedModule is not among Modules, because few communicators need it.
func OneSidedModule() driver.Module {
	return driver.Module{Files: source, Main: "one_sided.cu", Kernels: []string{"single_accesses", "few_accesses", "many_accesses", "operate_on_words"}}
}

// LoadOneSided is Load for OneSidedModule.
func LoadOneSided(device driver.Device, options driver.Options) (OneSided, error) {
	loaded, err := device.Load([]driver.Module{OneSidedModule()}, options)
	if err != nil {
		return OneSided{}, err
	}
	k := loaded[0]
	return OneSided{Single: k[0], Few: k[1], Many: k[2], Words: k[3]}, nil
}
