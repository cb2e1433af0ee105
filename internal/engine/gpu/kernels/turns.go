package kernels

import (
	"fmt"
	"unsafe"

	"github.com/shoal/shoal/internal/device/driver"
)

// These mirror turns.cu, whose comments explain the fields.

// BellBytes is the distance between two ranks' bells.
const BellBytes = 128

// Pause is where a block stands with one peer.
type Pause struct {
	Position, Offset, Call uint64
	Progress, Waits        uint32
}

// Turn starts the argument of each kernel in Turns.
type Turn struct {
	Bells, Pauses driver.Ptr
	First, Last   uint32
}

// PlanTurn is the argument of Turns.Plan.
type PlanTurn struct {
	Turn
	Args PlanArgs
}

// TransferTurn is the argument of Turns.Transfers.
type TransferTurn struct {
	Turn
	Args TransferArgs
}

// TurnEnd is the argument of Turns.End and Turns.RingPeers.
type TurnEnd struct {
	Turn
	Comm               Comm
	Blocks, Collective uint32
}

// Turns is the kernels of processes that take turns on a GPU.
type Turns struct{ Plan, Transfers, End, RingPeers driver.Kernel }

// TurnsModule is not among Modules, because few communicators need it.
func TurnsModule() driver.Module {
	return driver.Module{
		Files: source, Main: "turns.cu", Kernels: []string{"plan_turn", "transfer_turn", "end_turn", "ring_peers"},
		Defines: []string{
			"SHOAL_MATH=AnyMath",
			fmt.Sprint("SHOAL_PAUSE=", unsafe.Sizeof(Pause{})), fmt.Sprint("SHOAL_PLAN_TURN=", unsafe.Sizeof(PlanTurn{})),
			fmt.Sprint("SHOAL_TRANSFER_TURN=", unsafe.Sizeof(TransferTurn{})), fmt.Sprint("SHOAL_TURN_END=", unsafe.Sizeof(TurnEnd{})),
		},
	}
}

// LoadTurns makes those kernels resident on the device.
func LoadTurns(device driver.Device, options driver.Options) (Turns, error) {
	loaded, err := device.Load([]driver.Module{TurnsModule()}, options)
	if err != nil {
		return Turns{}, err
	}
	k := loaded[0]
	return Turns{Plan: k[0], Transfers: k[1], End: k[2], RingPeers: k[3]}, nil
}
