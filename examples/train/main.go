// Train fits a small byte-level language model to a text file, data-parallel over any number of ranks.
//
//	go build -o train ./examples/train
//	./train book.txt
//	shoal run -n 4 -- ./train book.txt
//
// Each step draws one global batch. Every rank computes the gradient of its share, and an all-reduce
// adds the shares up, so the loss does not depend on the number of ranks.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"os"

	"github.com/shoal/shoal"
)

var (
	steps        = flag.Int("steps", 500, "training steps")
	batchSize    = flag.Int("batch", 128, "examples per step, over all ranks")
	learningRate = flag.Float64("rate", 0.005, "learning rate")
	seed         = flag.Uint64("seed", 1, "seed of the initial weights and the batches")
)

func main() {
	flag.Parse()
	if err := run(context.Background()); err != nil {
		fmt.Fprintln(os.Stderr, "train:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context) error {
	if flag.NArg() != 1 {
		return errors.New("give one text file, after any flags: train [-steps N] [-batch N] [-rate R] [-seed N] FILE")
	}
	if *steps < 1 || *batchSize < 1 || !(*learningRate > 0) {
		return errors.New("-steps, -batch and -rate must be above zero")
	}
	text, err := readText(flag.Arg(0))
	if err != nil {
		return err
	}

	comm, err := shoal.Init(ctx)
	if err != nil {
		return err
	}
	defer comm.Close()

	// With one seed, all ranks start from the same weights and draw the same batches.
	random := rand.New(rand.NewPCG(*seed, 0))
	weights := randomParameters(random)
	if err := train(ctx, comm, weights, text, random); err != nil {
		return err
	}
	if comm.Rank() == 0 {
		fmt.Printf("sample %q\n", weights.continueText(text[:contextBytes], 200, random))
	}
	return nil
}

func train(ctx context.Context, comm *shoal.Comm, weights *parameters, text []byte, random *rand.Rand) error {
	gradient := newParameters()
	optimizer := newAdam(len(weights.all), *learningRate)
	share := 1 / float32(*batchSize)
	for step := 1; step <= *steps; step++ {
		clear(gradient.all)
		loss := []float32{0}
		for example := range *batchSize {
			at := random.IntN(len(text) - contextBytes)
			if example%comm.Size() == comm.Rank() {
				loss[0] += weights.backpropagate(gradient, text[at:at+contextBytes], text[at+contextBytes], share)
			}
		}

		if err := comm.AllReduce(ctx, shoal.Slice(gradient.all), shoal.Slice(gradient.all), shoal.Sum); err != nil {
			return err
		}
		optimizer.step(weights.all, gradient.all)

		if step == 1 || step%50 == 0 || step == *steps {
			if err := comm.AllReduce(ctx, shoal.Slice(loss), shoal.Slice(loss), shoal.Sum); err != nil {
				return err
			}
			if comm.Rank() == 0 {
				fmt.Printf("step %4d  loss %.4f\n", step, loss[0])
			}
		}
	}
	return nil
}
