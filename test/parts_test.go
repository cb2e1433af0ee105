package test

import (
	"reflect"

	"github.com/shoal/shoal"
	"github.com/shoal/shoal/internal/comm"
)

// partsOf returns the engines and the rest of a rank, which the API hides.
func partsOf(c *shoal.Comm) *comm.Rank {
	return (*comm.Rank)(reflect.ValueOf(c).Elem().FieldByName("core").Elem().FieldByName("parts").UnsafePointer())
}
