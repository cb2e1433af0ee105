package main

// #include "core.h"
import "C"

import (
	"unsafe"

	"github.com/shoal/shoal/internal/comm"
)

func namesIn(m *C.shoal_membership) comm.JoinOption {
	option := comm.JoinOption{Name: C.GoString(m.name)}
	if m.job_ranks != nil && m.size > 0 {
		for _, rank := range unsafe.Slice(m.job_ranks, m.size) {
			option.JobRanks = append(option.JobRanks, int(rank))
		}
	}
	return option
}

//export shoal_go_set_name
func shoal_go_set_name(handle C.shoal_comm, name *C.char, e *C.shoal_error) C.int {
	return withComm(handle, e, func(c *communicator) error {
		c.SetName(C.GoString(name))
		return nil
	})
}
