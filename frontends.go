package shoal

import "github.com/shoal/shoal/internal/comm"

func init() {
	comm.Behind = func(comm any) *comm.Rank { return comm.(*Comm).core }
}
