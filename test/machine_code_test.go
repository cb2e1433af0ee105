package test

import (
	"os"
	"sync"

	"github.com/shoal/shoal/internal/device/emulator/cdna"
)

// machineCode loads the kernels of a process whose SHOAL_TEST_VENDOR names an architecture.
var machineCode = sync.OnceValue(func() *cdna.Loader {
	return &cdna.Loader{Architecture: os.Getenv("SHOAL_TEST_VENDOR"), CoverageDir: os.Getenv("SHOAL_TEST_COVERAGE")}
})
