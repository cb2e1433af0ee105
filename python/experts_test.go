package python_test

import "testing"

// The example's layer is one of the tests, and it is for 4 ranks.
func TestTorchExperts(t *testing.T) { torchrun(t, 4, "cpu", "experts") }
