package main

// #include "core.h"
import "C"

import (
	"context"
	"log/slog"
	"time"

	"github.com/shoal/shoal/internal/config"
	"github.com/shoal/shoal/internal/dl"
	"github.com/shoal/shoal/internal/lateness"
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

//export shoal_go_on_lateness
func shoal_go_on_lateness(listener uintptr, _ *C.shoal_error) C.int {
	lateness.Listen(func(text string) {
		frame := dl.NewFrame()
		defer frame.Release()
		frame.Call(dl.Func{Address: listener}, frame.CString(text))
	})
	return C.SHOAL_OK
}
