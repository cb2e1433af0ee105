package call

// Kernel is the code that runs a call on a GPU.
type Kernel uint8

// The kernels. The interpreter runs any plan, and the others are fused forms of some.
const (
	Interpreter Kernel = iota
	// Exchange is the direct collectives of one host: through queues, or in one pass between registered buffers.
	Exchange
	InlineOneShot
	InlineTwoShot
	InlineExchange
	// TwoShot goes through queues, or straight between registered buffers where all links are a fabric.
	TwoShot
	Quantised
	PointToPoint
	// CopyEngines is no kernel: the ranks copy from each other's windows, and their streams wait.
	CopyEngines
	// Grouped runs several calls of a group. The engine chooses it, after selection.
	Grouped
)

var kernelNames = [...]string{
	"interpreter", "exchange", "inline-one-shot", "inline-two-shot", "inline-exchange", "two-shot", "quantised",
	"point-to-point", "copy-engines", "group",
}

func (k Kernel) String() string { return kernelNames[k] }
