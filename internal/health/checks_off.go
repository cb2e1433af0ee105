//go:build shoal_unchecked

package health

// Checked is false: this build is for timing only, and does not notice data from a mismatched call.
const Checked = false
