package main

// #include "core.h"
import "C"

import (
	"context"

	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/comm"
	"github.com/shoal/shoal/internal/fault"
	"github.com/shoal/shoal/internal/plan"
)

// This compiles only if C has Go's number.
var _ [call.ScaledLength]struct{} = [C.SHOAL_SCALED_LENGTH]struct{}{}

type expertSet struct {
	*comm.Experts
	onDevice bool
}

var expertSets = table[expertSet]{missing: fault.Error{Kind: fault.Invalid, Detail: "the experts are closed; close them after their last call"}}

var expertCalls = [...]plan.Collective{
	C.SHOAL_DISPATCH: plan.Dispatch, C.SHOAL_COMBINE: plan.Combine, C.SHOAL_COMBINE_GRADIENT: plan.CombineGradient,
}

func errUnknownExpertNumber() error {
	return fault.Invalidf("the call or one of its types is unknown to the experts; use bfloat16, float16 or float32")
}

//export shoal_go_open_experts
func shoal_go_open_experts(handle C.shoal_comm, config *C.shoal_expert_config, w *C.shoal_wait, out *C.shoal_experts, e *C.shoal_error) C.int {
	return withComm(handle, e, func(c *communicator) error {
		if uint(config._type) >= uint(len(types)) {
			return errUnknownExpertNumber()
		}
		stated := call.ExpertConfig{
			Experts: int(config.experts), TopK: int(config.top_k), Hidden: int(config.hidden), Type: types[config._type],
			MaxTokens: int(config.max_tokens), MaxRows: int(config.max_rows),
		}
		return aside(w, func(ctx context.Context) error {
			x, err := c.NewExperts(ctx, stated, c.HasGPU())
			if err == nil {
				config.max_rows, config.routing_length = C.int64_t(x.Set().MaxRows), C.int64_t(x.Set().RoutingLength)
				*out = C.shoal_experts(expertSets.add(expertSet{x, c.HasGPU()}))
			}
			return err
		})
	})
}

//export shoal_go_close_experts
func shoal_go_close_experts(handle C.shoal_experts, w *C.shoal_wait, e *C.shoal_error) C.int {
	x, err := expertSets.take(uint64(handle))
	if err == nil {
		err = aside(w, x.Close)
	}
	return report(err, e)
}

//export shoal_go_forget_experts
func shoal_go_forget_experts(handle C.shoal_experts, e *C.shoal_error) C.int {
	expertSets.remove(uint64(handle))
	return report(nil, e)
}

//export shoal_go_run_experts
func shoal_go_run_experts(given *C.shoal_expert_call, w *C.shoal_wait, e *C.shoal_error) C.int {
	x, err := expertSets.get(uint64(given.experts))
	if err != nil {
		return report(err, e)
	}
	known := uint(given.kind) < uint(len(expertCalls))
	buffer := func(b *C.shoal_buffer) comm.Buffer {
		switch known = known && uint(b._type) < uint(len(types)); {
		case !known || b.count == 0:
			return comm.Buffer{}
		case x.onDevice:
			return comm.DeviceBuffer(uintptr(b.address), types[b._type], int(b.count))
		}
		return hostBuffer(b.address, types[b._type], int(b.count))
	}
	r := comm.ExpertRequest{
		Tokens: buffer(&given.tokens), IDs: buffer(&given.ids), Weights: buffer(&given.weights), Rows: buffer(&given.rows),
		Scales: buffer(&given.scales), Counts: buffer(&given.counts), Routing: buffer(&given.routing),
		Outputs: buffer(&given.outputs), WeightGradients: buffer(&given.weight_gradients),
	}
	if !known {
		return report(errUnknownExpertNumber(), e)
	}
	r.Collective = expertCalls[given.kind]
	options := comm.Options{Stream: uintptr(given.stream), HasStream: x.onDevice}
	return report(inEngine(w, func(ctx context.Context) error { return x.Do(ctx, &r, &options) }), e)
}
