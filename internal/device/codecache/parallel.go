package codecache

import (
	"runtime"

	"golang.org/x/sync/errgroup"

	"github.com/shoal/shoal/internal/device/driver"
)

// Each builds the modules side by side, one per processor, and returns the results in their order.
func Each[T any](modules []driver.Module, build func(driver.Module) (T, error)) ([]T, error) {
	results := make([]T, len(modules))
	var group errgroup.Group
	group.SetLimit(runtime.GOMAXPROCS(0))
	for i, module := range modules {
		group.Go(func() (err error) {
			results[i], err = build(module)
			return err
		})
	}
	return results, group.Wait()
}
