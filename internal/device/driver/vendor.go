package driver

// Vendor is a maker of GPUs. Kernels of different vendors cannot share memory.
type Vendor uint8

// The vendors.
const (
	NVIDIA Vendor = iota
	AMD
)

var vendors = [...]struct {
	name, visibleDevices string
	lanes, lineBytes     int
}{
	NVIDIA: {name: "NVIDIA", visibleDevices: "CUDA_VISIBLE_DEVICES", lanes: 32, lineBytes: 128},
	AMD:    {name: "AMD", visibleDevices: "HIP_VISIBLE_DEVICES", lanes: 64, lineBytes: 64},
}

func (v Vendor) String() string { return vendors[v].name }

// Lanes returns the threads in a warp: kWarp in platform.cuh.
func (v Vendor) Lanes() int { return vendors[v].lanes }

// LineBytes returns the length of the lines that can arrive whole: kLineBytes in platform.cuh.
func (v Vendor) LineBytes() int { return vendors[v].lineBytes }

// VisibleDevices names the variable with which the vendor's users choose GPUs.
func (v Vendor) VisibleDevices() string { return vendors[v].visibleDevices }
