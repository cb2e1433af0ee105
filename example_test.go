package shoal_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"math"
	"sync"

	"github.com/shoal/shoal"
)

// Run alone, a program is a world of one. Under a launcher, each process is one rank.
func Example() {
	ctx := context.Background()
	comm, err := shoal.Init(ctx)
	if err != nil {
		log.Fatal(err)
	}
	defer comm.Close()

	gradient := []float32{1, 2, 3}
	err = comm.AllReduce(ctx, shoal.Slice(gradient), shoal.Slice(gradient), shoal.Sum)
	fmt.Println(comm.Rank(), comm.Size(), gradient, err)
	// Output: 0 1 [1 2 3] <nil>
}

// onRanks runs a function on n ranks of this process.
func onRanks(n int, run func(ctx context.Context, comm *shoal.Comm) error) {
	ctx := context.Background()
	comms, err := shoal.Local(ctx, n)
	if err != nil {
		log.Fatal(err)
	}
	var running sync.WaitGroup
	for _, comm := range comms {
		running.Go(func() {
			if err := errors.Join(run(ctx, comm), comm.Close()); err != nil {
				log.Fatal(err)
			}
		})
	}
	running.Wait()
}

func ExampleComm_Broadcast() {
	onRanks(3, func(ctx context.Context, comm *shoal.Comm) error {
		seed := []int{100 + comm.Rank()}
		err := comm.Broadcast(ctx, shoal.Slice(seed), shoal.Slice(seed), 2)
		if comm.Rank() == 0 {
			fmt.Println(seed)
		}
		return err
	})
	// Output: [102]
}

// Each rank gets its own part of the mean.
func ExampleComm_ReduceScatter() {
	onRanks(2, func(ctx context.Context, comm *shoal.Comm) error {
		gradient, shard := [][]float32{{1, 2, 3, 4}, {3, 4, 5, 6}}[comm.Rank()], make([]float32, 2)
		err := comm.ReduceScatter(ctx, shoal.Slice(shard), shoal.Slice(gradient), shoal.Avg)
		if comm.Rank() == 1 {
			fmt.Println(shard)
		}
		return err
	})
	// Output: [4 5]
}

// Both ranks send one letter to rank 0, and two to rank 1.
func ExampleComm_AllToAllV() {
	onRanks(2, func(ctx context.Context, comm *shoal.Comm) error {
		n := comm.Rank() + 1
		sent, received := []byte([]string{"abc", "xyz"}[comm.Rank()]), make([]byte, 2*n)
		sentParts := shoal.Layout{Counts: shoal.Slice([]int{1, 2}), Offsets: shoal.Slice([]int{0, 1})}
		receivedParts := shoal.Layout{Counts: shoal.Slice([]int{n, n}), Offsets: shoal.Slice([]int{0, n})}
		err := comm.AllToAllV(ctx, shoal.Slice(received), shoal.Slice(sent), receivedParts, sentParts)
		if comm.Rank() == 1 {
			fmt.Println(string(received))
		}
		return err
	})
	// Output: bcyz
}

// Go has no 16-bit floats, so a slice holds their bits.
func ExampleBuffer_As() {
	onRanks(2, func(ctx context.Context, comm *shoal.Comm) error {
		bits := []uint16{0x3fc0} // 1.5
		values := shoal.Slice(bits).As(shoal.BFloat16)
		err := comm.AllReduce(ctx, values, values, shoal.Sum)
		if comm.Rank() == 0 {
			fmt.Println(math.Float32frombits(uint32(bits[0]) << 16))
		}
		return err
	})
	// Output: 3
}

// This needs a GPU. The call is queued on a stream, here the default one, behind the kernels that fill the buffer.
func ExampleOnGPU() {
	ctx := context.Background()
	comm, err := shoal.Init(ctx, shoal.OnGPU(0))
	if err != nil {
		log.Fatal(err)
	}
	defer comm.Close()

	// shoal.Device describes memory that the program has allocated itself.
	gradient, err := comm.Alloc(ctx, shoal.BFloat16, 1<<20)
	if err == nil {
		const stream = 0
		err = errors.Join(comm.AllReduce(ctx, gradient, gradient, shoal.Avg, shoal.OnStream(stream)), comm.Wait(ctx, stream))
	}
	fmt.Println(err)
}

func ExampleComm_AllGatherV() {
	onRanks(3, func(ctx context.Context, comm *shoal.Comm) error {
		words, text := []string{"a ", "shoal ", "of ranks"}, make([]byte, 16)
		err := comm.AllGatherV(ctx, shoal.Slice(text), shoal.Slice([]byte(words[comm.Rank()])), []int{2, 6, 8})
		if comm.Rank() == 0 {
			fmt.Println(string(text))
		}
		return err
	})
	// Output: a shoal of ranks
}

// Every rank sends to the next and receives from the previous. In a group, their order does not matter.
func ExampleGroup() {
	onRanks(4, func(ctx context.Context, comm *shoal.Comm) error {
		rank, size := comm.Rank(), comm.Size()
		mine, theirs := []int{10 * rank}, []int{0}
		var group shoal.Group
		err := errors.Join(
			comm.Recv(ctx, shoal.Slice(theirs), (rank+size-1)%size, shoal.InGroup(&group)),
			comm.Send(ctx, shoal.Slice(mine), (rank+1)%size, shoal.InGroup(&group)),
			group.Run(ctx))
		if rank == 0 {
			fmt.Println(theirs)
		}
		return err
	})
	// Output: [30]
}

func ExampleAsync() {
	onRanks(2, func(ctx context.Context, comm *shoal.Comm) error {
		layers := [][]float64{{1, 2}, {3}}
		var handle shoal.Handle
		for _, layer := range layers {
			if err := comm.AllReduce(ctx, shoal.Slice(layer), shoal.Slice(layer), shoal.Sum, shoal.Async(&handle)); err != nil {
				return err
			}
			// The next layer's gradient would be computed here.
		}
		err := handle.Wait(ctx)
		if comm.Rank() == 0 {
			fmt.Println(layers)
		}
		return err
	})
	// Output: [[2 4] [6]]
}

func ExampleError() {
	onRanks(3, func(ctx context.Context, comm *shoal.Comm) error {
		values := shoal.Slice(make([]float32, 8+comm.Rank()/2)) // rank 2 has one too many
		err := comm.AllReduce(ctx, values, values, shoal.Sum)
		if fault, ok := errors.AsType[*shoal.Error](err); ok && comm.Rank() == 0 {
			fmt.Println(errors.Is(err, shoal.ErrMismatch), fault.Culprits[0].Rank, fault.Culprits[0].Call)
		}
		return nil
	})
	// Output: true 2 allreduce(9 x float32, sum, dda-flat/simple)
}

// The even and the odd ranks each get a communicator of their own.
func ExampleComm_Split() {
	onRanks(4, func(ctx context.Context, comm *shoal.Comm) error {
		half, err := comm.Split(ctx, comm.Rank()%2, 0)
		if err != nil {
			return err
		}
		defer half.Close()
		ranks := []int{comm.Rank()}
		err = half.AllReduce(ctx, shoal.Slice(ranks), shoal.Slice(ranks), shoal.Sum)
		if comm.Rank() == 1 {
			fmt.Println(half.Size(), ranks)
		}
		return err
	})
	// Output: 2 [4]
}

// The survivors of a failure go on without the rank at fault.
func ExampleComm_Shrink() {
	onRanks(3, func(ctx context.Context, comm *shoal.Comm) error {
		if comm.Rank() == 1 {
			comm.Abort()
			return nil
		}
		failure, _ := errors.AsType[*shoal.Error](comm.Barrier(ctx))
		survivors, err := comm.Shrink(ctx, []int{failure.Culprits[0].Rank})
		if err != nil {
			return err
		}
		defer survivors.Close()
		if comm.Rank() == 2 {
			fmt.Println("rank", survivors.Rank(), "of", survivors.Size())
		}
		return survivors.Barrier(ctx)
	})
	// Output: rank 1 of 2
}

// Peers reach allocated memory without a copy.
func ExampleComm_Alloc() {
	onRanks(2, func(ctx context.Context, comm *shoal.Comm) error {
		buffer, err := comm.Alloc(ctx, shoal.Float32, 1<<20)
		if err != nil {
			return err
		}
		values, err := shoal.Elements[float32](buffer)
		if err != nil {
			return err
		}
		values[0] = 1.5
		err = comm.AllReduce(ctx, buffer, buffer, shoal.Sum)
		if comm.Rank() == 0 {
			fmt.Println(values[:2])
		}
		return errors.Join(err, comm.Free(ctx, buffer))
	})
	// Output: [3 0]
}

// The program carries the ID to its ranks, here goroutines, by any means.
func ExampleJoin() {
	id, err := shoal.NewID()
	if err != nil {
		log.Fatal(err)
	}
	var ranks sync.WaitGroup
	for rank := range 2 {
		ranks.Go(func() {
			comm, err := shoal.Join(context.Background(), id, rank, 2)
			if err != nil {
				log.Fatal(err)
			}
			defer comm.Close()
			if err := comm.Barrier(context.Background()); err == nil && rank == 0 {
				fmt.Println(comm.Size(), "ranks")
			}
		})
	}
	ranks.Wait()
	// Output: 2 ranks
}

// A quarter of the bytes travel, and the result is close.
func ExampleWithCompression() {
	onRanks(2, func(ctx context.Context, comm *shoal.Comm) error {
		gradient := []float32{1e-6, -3e-6, 0}
		err := comm.AllReduce(ctx, shoal.Slice(gradient), shoal.Slice(gradient), shoal.Sum, shoal.WithCompression(shoal.CompressInt8))
		if comm.Rank() == 0 {
			fmt.Printf("%.1g\n", gradient)
		}
		return err
	})
	// Output: [2e-06 -6e-06 0]
}
