package cdna

import (
	"os"
	"strings"
	"testing"

	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/device/driver/drivertest"
	"github.com/shoal/shoal/internal/device/emulator"
	"github.com/shoal/shoal/internal/device/hip"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestMain(m *testing.M) {
	if rocm := os.Getenv("SHOAL_TEST_ROCM"); rocm != "" {
		_ = os.Setenv("ROCM_PATH", rocm)
		_, _ = hip.Open() // before the emulator loads a C++ library that is too old for it
	}
	os.Exit(m.Run())
}

func needROCm(t *testing.T) {
	if os.Getenv("SHOAL_TEST_ROCM") == "" || testing.Short() {
		t.Skip("needs SHOAL_TEST_ROCM, as from .ci/install hip, and minutes to compile")
	}
}

func emulate(t *testing.T, loader *Loader) *emulator.Emulator {
	needROCm(t)
	e, err := emulator.New(emulator.Options{Vendor: driver.AMD, Devices: 2, MachineCode: loader.Load})
	check(t, err)
	t.Cleanup(func() { check(t, e.Close()) })
	return e
}

func TestConformance(t *testing.T) {
	for architecture := range targets {
		t.Run(architecture, func(t *testing.T) {
			drivertest.Run(t, drivertest.Subject{Driver: emulate(t, &Loader{Architecture: architecture}), OneProcess: true})
		})
	}
}

func TestUnknownInstructionsFailAtLoadByName(t *testing.T) {
	needROCm(t)
	loader := Loader{Architecture: "gfx942", Rewrite: strings.NewReplacer(
		"s_barrier", "v_mfma_f32_4x4x1_16b_f32 a[0:3], v0, v1, a[0:3]", "s_endpgm", "v_add_f32_e64 v0, v0, v1 mul:2").Replace}
	_, err := loader.Load(drivertest.Module(t))
	drivertest.ExpectError(t, err, nil, "unknown opcode v_mfma_f32_4x4x1_16b_f32", "v_add_f32: unknown operand or modifier mul")
}
