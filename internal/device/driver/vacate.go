package driver

// Vacater is the part of a Device that can free memory and keep its addresses, which graphs may hold.
type Vacater interface {
	// Vacate takes memory of AllocMappable that was never shared, and that no kernel is using. It reports false, and does
	// nothing, if that is ordinary memory. Free takes vacant addresses too.
	Vacate(p Ptr) (vacant bool, err error)
	// Refill gives vacant addresses uninitialised memory again, for this device's kernels.
	Refill(p Ptr) error
}
