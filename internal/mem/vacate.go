package mem

import "github.com/shoal/shoal/internal/device/driver"

// Vacate frees a block's memory and keeps its address, if the block is Vacatable and the device can. No kernel may be running.
func (h *Heap) Vacate(b *Block) error {
	if vacater, able := h.Device.(driver.Vacater); able && b.kind == Vacatable && !b.vacant.Load() {
		vacant, err := vacater.Vacate(b.Address)
		b.vacant.Store(vacant)
		return err
	}
	return nil
}

// Refill undoes Vacate, if that has freed the block, and leaves zeros.
func (h *Heap) Refill(b *Block) error {
	if !b.vacant.Load() {
		return nil
	}
	if err := h.Device.(driver.Vacater).Refill(b.Address); err != nil {
		return err
	}
	b.vacant.Store(false)
	return h.Device.Zero(b.Address, b.Bytes, h.Stream)
}
