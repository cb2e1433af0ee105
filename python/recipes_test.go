package python_test

import (
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"
)

// TestRecipes starts each script as docs/recipes.md says to.
func TestRecipes(t *testing.T) {
	python := torchPython(t)
	if named := os.Getenv("SHOAL_TEST_RECIPES"); named != "" {
		python = named
	}
	for _, recipe := range []struct {
		name, module, launcher string
		trainings              int
	}{
		{"accelerate", "accelerate", "../build/bin/shoal run --gloo -n 2 --", 1},
		{"trainer", "transformers", "../build/bin/shoal run --gloo -n 2 --", 1},
		{"lightning", "lightning", "", 1},
		{"deepspeed", "deepspeed", "../build/bin/shoal run -n 2 --", 3},
	} {
		t.Run(recipe.name, func(t *testing.T) {
			needModule(t, python, recipe.module)
			run(t, nil, "make", "-C", "..", "build/bin/shoal")
			env := append(checkout(t), noGloo, "SHOAL_DEBUG=info", "HF_HUB_OFFLINE=1", "DS_ACCELERATOR=cpu",
				"PATH="+filepath.Dir(python)+":"+os.Getenv("PATH")) // DeepSpeed looks for ninja there
			output := run(t, env, append(strings.Fields(recipe.launcher), python, "../examples/recipes/with_"+recipe.name+".py")...)
			if !regexp.MustCompile(`rank 1 nranks 2 .* Init COMPLETE`).MatchString(output) {
				t.Errorf("Shoal did not connect two ranks:\n%s", output)
			}
			losses := regexp.MustCompile(`loss ([\d.]+) -> ([\d.]+)`).FindAllStringSubmatch(output, -1)
			if len(losses) != recipe.trainings {
				t.Fatalf("got %d losses, want %d:\n%s", len(losses), recipe.trainings, output)
			}
			for _, loss := range losses {
				t.Log(loss[0])
				before, _ := strconv.ParseFloat(loss[1], 64)
				if after, err := strconv.ParseFloat(loss[2], 64); err != nil || after > before/4 {
					t.Errorf("the model did not learn: %s", loss[0])
				}
			}
		})
	}
}
