package main

import (
	"bytes"
	"strings"
	"testing"
)

func TestDraw(t *testing.T) {
	picture, err := draw(strings.NewReader(`{"gpu": "G", "nccl_version": "2.32.3", "tables": [{"title": "allreduce, 2 ranks, graph",
		"contenders": [{"results": [{"bytes": 1024}, {"bytes": 4096}]}], "leads": [{"of": "shoal", "over": "nccl", "ratios": [2, 3]}]}]}`))
	if err != nil || !bytes.Contains(picture, []byte("2 ranks, graph")) || !bytes.Contains(picture, []byte("NCCL 2.32.3")) {
		t.Errorf("got %v and %.300s", err, picture)
	}
	if _, err := draw(strings.NewReader(`{"tables": []}`)); err == nil {
		t.Error("drew a run that has no NCCL")
	}
}
