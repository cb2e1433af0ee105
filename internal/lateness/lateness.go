// Package lateness warns of ranks that keep others waiting. Lateness is no failure: a rank may be writing a
// checkpoint, or be held by a debugger.
package lateness

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/shoal/shoal/internal/config"
)

var listeners struct {
	sync.Mutex
	all []func(text string)
}

// Listen has a function called with every later warning, whatever the log's level is.
func Listen(listener func(text string)) {
	listeners.Lock()
	defer listeners.Unlock()
	listeners.all = append(listeners.all, listener)
}

// Warn tells the log and the listeners.
func Warn(cfg *config.Config, text string) {
	cfg.Logger().Warn(text)
	listeners.Lock()
	defer listeners.Unlock()
	for _, listener := range listeners.all {
		listener(text)
	}
}

// Describe puts what is known of the late ranks and of the wait into one sentence.
func Describe(late, waiter string, waited time.Duration, call string) string {
	return fmt.Sprintf("%s. %s has waited %v in %s, and goes on waiting", late, waiter, waited.Round(100*time.Millisecond), call)
}

// Watch warns about a wait when it has lasted SHOAL_WARN_AFTER, and whenever it has doubled, until stop is called.
// The function findLate names the late ranks, or returns "" if it cannot.
func Watch(cfg *config.Config, waiter, call string, findLate func(context.Context) string) (stop func()) {
	if cfg.WarnAfter == 0 {
		return func() {}
	}
	ctx, cancel := context.WithCancel(context.Background())
	var watching sync.WaitGroup
	watching.Go(func() {
		for waited, pause := cfg.WarnAfter, cfg.WarnAfter; ; waited, pause = 2*waited, waited {
			select {
			case <-ctx.Done():
				return
			case <-time.After(pause):
			}
			if late := findLate(ctx); late != "" && ctx.Err() == nil {
				Warn(cfg, Describe(late, waiter, waited, call))
			}
		}
	})
	return func() {
		cancel()
		watching.Wait()
	}
}
