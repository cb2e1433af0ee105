package main

// #include "core.h"
import "C"

import (
	"context"
	"log/slog"

	"github.com/shoal/shoal/internal/config"
)

//export shoal_go_log
func shoal_go_log(level C.int, subsystem, text *C.char, e *C.shoal_error) C.int {
	cfg, err := config.Load()
	if err == nil {
		cfg.Logger().Log(context.Background(), slog.Level(level), C.GoString(text), "subsystem", C.GoString(subsystem))
	}
	return report(err, e)
}
