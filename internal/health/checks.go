//go:build !shoal_unchecked

package health

// Checked is false only in the build that measures what flight recorders, signatures and error checks cost.
const Checked = true
