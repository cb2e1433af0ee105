package main

// #include "core.h"
import "C"

import (
	"context"
	"log/slog"
	"time"

	"github.com/shoal/shoal/internal/config"
)

//export shoal_go_log
func shoal_go_log(level C.int, subsystem, text *C.char, e *C.shoal_error) C.int {
	cfg, err := config.Load()
	if ctx := context.Background(); err == nil && cfg.Logger().Enabled(ctx, slog.Level(level)) {
		record := slog.NewRecord(time.Now(), slog.Level(level), C.GoString(text), 0) // this file is not the source
		record.Add("subsystem", C.GoString(subsystem))
		err = cfg.Logger().Handler().Handle(ctx, record)
	}
	return report(err, e)
}
