package main

// #include "core.h"
import "C"

import (
	"encoding/json"
	"errors"
	"io"
	"os"

	"golang.org/x/sys/unix"

	"github.com/shoal/shoal/internal/status"
)

//export shoal_go_write_stats
func shoal_go_write_stats(descriptor C.int, e *C.shoal_error) C.int {
	return report(writeTo(descriptor, func(w io.Writer) error { return json.NewEncoder(w).Encode(status.OwnProcess().Communicators) }), e)
}

//export shoal_go_write_trace
func shoal_go_write_trace(descriptor C.int, e *C.shoal_error) C.int {
	return report(writeTo(descriptor, func(w io.Writer) error { return status.WriteTrace(w, status.OwnSurveys()...) }), e)
}

func writeTo(descriptor C.int, write func(io.Writer) error) error {
	own, err := unix.FcntlInt(uintptr(descriptor), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return err
	}
	file := os.NewFile(uintptr(own), "the report")
	return errors.Join(write(file), file.Close())
}
