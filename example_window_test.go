package shoal_test

import (
	"context"
	"errors"
	"fmt"

	"github.com/shoal/shoal"
)

// Each rank writes its element into the window of rank 0, which waits for all of them.
func ExampleWindow() {
	onRanks(3, func(ctx context.Context, comm *shoal.Comm) error {
		var gathered []int32
		if comm.Rank() == 0 {
			gathered = make([]int32, comm.Size())
		}
		window, err := comm.OpenWindow(ctx, shoal.Slice(gathered))
		if err != nil {
			return err
		}
		mine := []int32{int32(10 * (comm.Rank() + 1))}
		err = window.PutSignal(ctx, shoal.Slice(mine), 0, comm.Rank(), shoal.Signal{})
		if err == nil && comm.Rank() == 0 {
			err = comm.WaitSignal(ctx, []shoal.Expected{{Peer: 0, Count: 1}, {Peer: 1, Count: 1}, {Peer: 2, Count: 1}})
			fmt.Println(gathered)
		}
		return errors.Join(err, window.Close(ctx))
	})
	// Output: [10 20 30]
}
