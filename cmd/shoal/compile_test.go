package main

import "testing"

func TestCompileSaysWhatToChange(t *testing.T) {
	t.Setenv("SHOAL_CACHE_DIR", t.TempDir())
	t.Setenv("SHOAL_NVRTC", "/nowhere/libnvrtc.so")
	wantAdvice(t, map[string]string{
		"compile -t h100":                   "such as sm_90 or gfx942",
		"compile -t sm_90,sm_70":            "8.0 or later",
		"compile -t sm_90/..":               "such as sm_90",
		"compile -t sm_90":                  "set SHOAL_NVRTC",
		"compile -t sm_90 -o /dev/null/out": "name another folder",
	})
}
