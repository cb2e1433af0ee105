package gpu

import (
	"slices"
	"testing"

	"github.com/shoal/shoal/internal/device/driver"
)

func TestWaitingRanksLeaveHalfOfASharedGPU(t *testing.T) {
	h100 := &driver.Info{Vendor: driver.NVIDIA, Processors: 132, Threads: 512}
	for ranks := 2; ranks <= maxRanksPerDevice; ranks++ {
		devices := slices.Repeat([]*driver.Info{h100}, ranks)
		blocks, polite := blocksFor(devices, 0)
		if blocks != polite || (ranks-1)*blocks > 66 || blocks < 9 {
			t.Errorf("%d ranks get %d blocks by default, and %d are polite", ranks, blocks, polite)
		}
		if asked, stillPolite := blocksFor(devices, 128/ranks); asked != 128/ranks || stillPolite > polite {
			t.Errorf("%d ranks that ask for %d blocks get %d, and %d are polite", ranks, 128/ranks, asked, stillPolite)
		}
	}
	own := []*driver.Info{h100, {Vendor: driver.NVIDIA, UUID: driver.UUID{1}, Processors: 132}}
	if blocks, polite := blocksFor(own, 0); blocks != defaultMaxBlocks || polite != blocks {
		t.Errorf("ranks with a GPU each get %d blocks, and %d are polite", blocks, polite)
	}
}
