// Gen writes the kernels' view of the constants and structs that they share with Go. Usage: gen FILE
package main

import (
	"fmt"
	"log"
	"os"
	"reflect"
	"regexp"
	"strings"
	"sync/atomic"

	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/device/driver"
	k "github.com/shoal/shoal/internal/engine/gpu/kernels"
	"github.com/shoal/shoal/internal/health"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/reduce"
)

type constant struct {
	name  string
	value any
}

var constants = append([]constant{
	{"MaxMembers", k.MaxMembers}, {"Depth", plan.Depth}, {"RecorderLength", health.FlightRecorderLength}, {"MaxOperands", k.MaxOperands},
	{"MaxInlineRanks", k.MaxInlineRanks}, {"InlineSlots", k.InlineSlots},
	{"OneShotRowPacks", call.OneShotRowPacks}, {"TwoShotRowPacks", call.TwoShotRowPacks},
	{"ResultSlots", k.ResultSlots}, {"DoorbellWords", k.DoorbellWords}, {"SliceGrain", k.SliceGrain},
	{"NumberStride", uint64(call.NumberStride)}, {"Private", k.Private}, {"Unregistered", k.Unregistered}, {"Unneeded", k.Unneeded},
	{"Input", plan.Input}, {"Output", plan.Output}, {"Scratch", plan.Scratch}, {"Wire", plan.Wire},
	{"PackedWire", k.Packed}, {"InCodedMove", k.InCodedMove},
	{"SumTo", k.SumTo}, {"ResultFrom", k.ResultFrom}, {"ResultTo", k.ResultTo}, {"RailEnds", k.RailEnds},
	{"Collective", k.InCollective}, {"Sending", k.InSend}, {"Receiving", k.InRecv}, {"AwaitingSignals", k.InWait},
	{"WrongSignature", k.WrongSignature}, {"OverlappingCalls", k.OverlappingCalls}, {"BadLayout", k.BadLayout},
	{"UnequalOwnParts", k.UnequalOwnParts},
	{"GroupCapacity", k.GroupCapacity}, {"TilePacks", k.TilePacks}, {"AwaitWord", driver.AwaitWord}, {"WriteWord", driver.WriteWord},
	{"SendsEach", k.SendsEach}, {"KeepsEach", k.KeepsEach}, {"Reduces", k.Reduces}, {"FromRoot", k.FromRoot}, {"ToRoot", k.ToRoot},
	{"RingSlots", k.RingSlots}, {"RingSlotBytes", k.RingSlotBytes}, {"ReadInPlace", k.ReadInPlace}, {"Confirm", k.Confirm},
	{"SlotPosted", k.SlotPosted}, {"SlotAnswered", k.SlotAnswered}, {"SlotRefused", k.SlotRefused}, {"Phases", k.Phases},
	{"Int8", reduce.Int8}, {"Uint8", reduce.Uint8}, {"Int32", reduce.Int32}, {"Uint32", reduce.Uint32},
	{"Int64", reduce.Int64}, {"Uint64", reduce.Uint64}, {"Float16", reduce.Float16}, {"Float32", reduce.Float32},
	{"Float64", reduce.Float64}, {"BFloat16", reduce.BFloat16}, {"Float8E4M3", reduce.Float8E4M3},
	{"Float8E5M2", reduce.Float8E5M2}, {"Float8E4M3FNUZ", reduce.Float8E4M3FNUZ}, {"Float8E5M2FNUZ", reduce.Float8E5M2FNUZ},
	{"Sum", reduce.Sum}, {"Prod", reduce.Prod}, {"Max", reduce.Max}, {"Min", reduce.Min}, {"Avg", reduce.Avg},
	{"RunBytes", reduce.RunBytes}, {"NoScale", reduce.NoScale}, {"GivenScale", reduce.GivenScale}, {"RowScale", reduce.RowScale},
	{"GroupScale", reduce.GroupScale},
	{"And", reduce.And}, {"Or", reduce.Or}, {"Xor", reduce.Xor},
}, expertConstants...)

// A struct follows those that it holds or points to. Kernels load those of the first list a pack at a time.
var (
	packed = []any{
		k.Header{}, k.Fifo{}, k.Path{}, k.Counters{}, k.BlockState{}, k.ChannelRecord{}, k.StepRecord{}, k.OperandRecord{},
	}
	others = []any{
		k.Pause{}, k.Status{}, k.PlanLaunch{}, k.HostsArgs{}, k.ExchangeArgs{}, k.InlineArgs{}, k.CompressArgs{}, k.FewTransfers{},
		k.ManyTransfers{}, k.StoreArgs{}, k.ProbeArgs{}, k.LaunchEnd{}, k.GroupArgs{},
		k.Rings{}, k.RemoteState{}, k.RemotePuts{}, k.RemoteWaits{},
		k.AccessState{}, k.SingleAccesses{}, k.FewAccesses{}, k.ManyAccesses{}, k.WordOps{}, k.ExpertArgs{},
		k.InlineRowsArgs{}, k.TwoShotRowsArgs{}, k.FollowUpArgs{},
	}
)

type header struct {
	strings.Builder
	declared map[reflect.Type]bool
}

func main() {
	h := header{declared: map[reflect.Type]bool{}}
	h.WriteString("// Code generated from layout.go and arguments.go, which explain it. DO NOT EDIT.\n// clang-format off\n")
	h.WriteString("#pragma once\n#include \"platform.cuh\"\n\n")
	for _, c := range constants {
		if _, wide := c.value.(uint64); wide {
			fmt.Fprintf(&h, "constexpr u64 k%s = %#xull;\n", c.name, c.value)
		} else {
			fmt.Fprintf(&h, "constexpr u32 k%s = %d;\n", c.name, c.value)
		}
	}
	for i := range packed {
		h.declare(reflect.TypeOf(packed[i]), "alignas(16) ")
	}
	for i := range others {
		h.declare(reflect.TypeOf(others[i]), "")
	}
	if err := os.WriteFile(os.Args[1], []byte(h.String()), 0o644); err != nil {
		log.Fatal(err)
	}
}

func (h *header) declare(t reflect.Type, alignment string) {
	if h.declared[t] {
		return
	}
	h.declared[t] = true
	var body strings.Builder
	for field := range t.Fields() {
		name, element, lengths := snakeCase(field.Name), field.Type, ""
		for ; element.Kind() == reflect.Array; element = element.Elem() {
			lengths += fmt.Sprintf("[%d]", element.Len())
		}
		kind := field.Tag.Get("c")
		if field.Anonymous {
			name, kind = kind, ""
		}
		if kind == "" {
			kind = h.typeName(element)
		}
		fmt.Fprintf(&body, "  %s %s%s;\n", kind, name, lengths)
	}
	fmt.Fprintf(h, "\nstruct %s%s {\n%s};\nstatic_assert(sizeof(%[2]s) == %[4]d);\n", alignment, t.Name(), body.String(), t.Size())
}

func (h *header) typeName(t reflect.Type) string {
	switch {
	case t == reflect.TypeFor[atomic.Uint64]():
		return "u64"
	case t.Kind() == reflect.Struct:
		h.declare(t, "")
		return t.Name()
	case t.Kind() == reflect.Int64:
		return "i64"
	}
	return fmt.Sprint("u", t.Bits())
}

var wordStart = regexp.MustCompile(`([a-z]|LL)([A-Z])`)

func snakeCase(name string) string {
	if name == "_" {
		return "padding"
	}
	return strings.ToLower(wordStart.ReplaceAllString(name, "${1}_$2"))
}
