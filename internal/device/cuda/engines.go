package cuda

import (
	"slices"
	"unsafe"

	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/dl"
	"github.com/shoal/shoal/internal/memory"
)

// memOp is CUstreamBatchMemOpParams. With no flags in its fourth word, a wait is for at least the value.
type memOp struct{ operation, address, value, _, _, _ uint64 }

var memOps = [...]uint64{driver.AwaitWord: memOpWait64, driver.WriteWord: memOpWrite64, driver.WriteHalf: memOpWrite32}

func (d *device) WaitForDoorbell(word driver.Ptr, stream driver.Stream) error {
	return d.queueMemOps([]memOp{{operation: memOpWait32, address: uint64(word), value: 1}, {operation: memOpWrite32, address: uint64(word)}}, stream)
}

func (d *device) OperateOnWords(ops []driver.WordOp, stream driver.Stream) error {
	var room [dl.StageBytes / unsafe.Sizeof(memOp{})]memOp
	for batch := range slices.Chunk(ops, len(room)) {
		for i, op := range batch {
			room[i] = memOp{operation: memOps[op.Kind], address: uint64(op.Address), value: op.Value}
		}
		if err := d.queueMemOps(room[:len(batch)], stream); err != nil {
			return err
		}
	}
	return nil
}

func (d *device) queueMemOps(ops []memOp, stream driver.Stream) error {
	c := d.Bind()
	c.Do(d.api.streamBatchMemOp, stream, uintptr(len(ops)), c.Stage(memory.Bytes(ops)), 0)
	return c.Finish()
}

// copyAttributes is CUmemcpyAttributes.
type copyAttributes struct {
	sourceOrder uint32
	_           [4]uint32 // hints for managed memory
	flags       uint32
}

var besideCompute = copyAttributes{sourceOrder: copyInStreamOrder, flags: copyPreferOverlap}

func (d *device) CopyBatch(copies *driver.Copies, stream driver.Stream) (taken bool, err error) {
	const wordBytes = int(unsafe.Sizeof(stream))
	var room [dl.StageBytes / wordBytes]uintptr
	count := len(copies.To)
	if d.api.memcpyBatchAsync.Address == 0 || stream <= legacyStream || 3*count > len(room) {
		return false, nil
	}
	for i := range count {
		room[i], room[count+i], room[2*count+i] = copies.To[i], copies.From[i], uintptr(copies.Bytes[i])
	}
	c := d.BindRelaxed()
	to, stride := c.Stage(memory.Bytes(room[:3*count])), uintptr(count*wordBytes)
	firstWithAttributes, failed := c.In(0, 0), c.Out(1)
	c.Do(d.api.memcpyBatchAsync, to, to+stride, to+2*stride, uintptr(count), uintptr(unsafe.Pointer(&besideCompute)), firstWithAttributes, 1,
		failed, stream)
	return true, c.Finish()
}
