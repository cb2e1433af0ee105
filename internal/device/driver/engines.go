package driver

// WordOpKind says what a WordOp does.
type WordOpKind uint64

// The kinds. A write follows all earlier work of its stream, for every observer.
const (
	// AwaitWord holds up the stream until 64 bits are at least the value. Both must be below 2^63.
	AwaitWord WordOpKind = iota
	WriteWord
	// WriteHalf writes 32 bits.
	WriteHalf
)

// WordOp is an access to one aligned word of pinned memory. Kernels read it too.
type WordOp struct {
	Kind    WordOpKind
	Address Ptr `c:"u64*"`
	Value   uint64
}

// WordOperator is the part of a Device whose streams write and wait for words without a kernel.
type WordOperator interface {
	// OperateOnWords queues the operations in their order. It can be captured, and allocates nothing.
	OperateOnWords(ops []WordOp, stream Stream) error
}

// Copies lists copies that may run in any order, or side by side.
type Copies struct {
	To, From []Ptr
	Bytes    []int
}

// Add lists one more, which must not be empty.
func (c *Copies) Add(to, from Ptr, bytes int) {
	c.To, c.From, c.Bytes = append(c.To, to), append(c.From, from), append(c.Bytes, bytes)
}

// Reset keeps the room.
func (c *Copies) Reset() { *c = Copies{c.To[:0], c.From[:0], c.Bytes[:0]} }

// BatchCopier is the part of a Device that can spread copies over its copy engines.
type BatchCopier interface {
	// CopyBatch queues copies between device memory, and prefers to leave the multiprocessors alone. The stream must not be
	// captured. It does nothing, and returns false, if the driver or the stream takes no batch.
	CopyBatch(copies *Copies, stream Stream) (taken bool, err error)
}
