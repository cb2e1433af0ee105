package kernels

import (
	"fmt"
	"unsafe"

	"github.com/shoal/shoal/internal/device/driver"
)

// CompressArgs is the argument of Set.Compress. It mirrors compress.cuh.
type CompressArgs struct {
	Collective
	Share, Total   uint64
	Length, Format uint32
	Stages
}

// Stages says, as 0 or 1, what a compressed collective does.
type Stages struct{ Offers, Sums, Spreads, Collects uint32 }

func compressModule() driver.Module {
	return driver.Module{
		Files: source, Main: "compress.cu", Kernels: []string{"compress"},
		Defines: []string{fmt.Sprintf("SHOAL_COMPRESS_ARGS=%d", unsafe.Sizeof(CompressArgs{}))},
	}
}
