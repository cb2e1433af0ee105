package shoal

import "github.com/shoal/shoal/internal/rank"

func init() {
	rank.Behind = func(comm any) *rank.Rank { return comm.(*Comm).core }
}
