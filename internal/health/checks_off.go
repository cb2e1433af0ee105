//go:build shoal_unchecked

package health

// Checked is false: this build is for timing only, and takes mismatched data for good.
const Checked = false
