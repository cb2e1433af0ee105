package plugin

import (
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/shoal/shoal/internal/dl"
)

// graceTime lets the calls that are under way end before a plugin's own handlers run.
const graceTime = 20 * time.Millisecond

// exiting is zero until the C library's exit has begun. Many programs exit with communicators open, whose receives are
// still being tested, and some plugins then free everything: aws-ofi-nccl does before version 11.
var exiting atomic.Int64

// watchExit registers exit handlers that set exiting and then wait. Call it after a plugin's init, so that they run before
// the plugin's own. They are the C library's time and usleep, because a forked child that exits must not enter Go.
func watchExit() error {
	var atExit, now, sleep dl.Func
	program, err := dl.Open("")
	if err == nil {
		err = program.Bind(map[string]*dl.Func{"__cxa_atexit": &atExit, "time": &now, "usleep": &sleep})
	}
	if err != nil {
		return err
	}
	frame := dl.NewFrame()
	defer frame.Release()
	frame.Call(atExit, sleep.Address, uintptr(graceTime.Microseconds()), 0)
	frame.Call(atExit, now.Address, uintptr(unsafe.Pointer(&exiting)), 0)
	return nil
}
