package bench

import (
	"context"
	"os"

	"github.com/shoal/shoal/internal/bootstrap/launcher"
	"github.com/shoal/shoal/internal/config"
)

// Place is where shoal.Init will put this process. Choosing a GPU needs it beforehand.
type Place struct {
	Rank, Size int
	Launched   bool
}

// FindPlace reads what a launcher, if there is one, has told this process.
func FindPlace(ctx context.Context) (Place, error) {
	settings, err := config.Load()
	if err != nil {
		return Place{}, err
	}
	alone, _ := launcher.Detect(ctx, func(string) string { return "" }, settings)
	job, err := launcher.Detect(ctx, os.Getenv, settings)
	return Place{job.Rank, job.Size, job.Launcher != alone.Launcher}, err
}
