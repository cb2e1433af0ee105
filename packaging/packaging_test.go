// Package packaging tests what make install, make dist and make wheel produce.
package packaging

import (
	"cmp"
	"os"
	"os/exec"
	"strings"
	"testing"
)

type step struct{ script, want string }

// run gives the scripts a folder, $T.
func run(t *testing.T, dir string, steps []step) {
	t.Helper()
	for _, step := range steps {
		var stderr strings.Builder
		cmd := exec.CommandContext(t.Context(), "sh", "-c", step.script)
		// The client's buffers are in host memory, which needs no GPU.
		cmd.Env, cmd.Stderr = append(os.Environ(), "T="+dir, "CUDA_VISIBLE_DEVICES="), &stderr
		if got, err := cmd.Output(); err != nil || strings.TrimSpace(string(got)) != step.want {
			t.Fatalf("%s\ngot %q, %v, want %q\n%s", step.script, got, err, step.want, &stderr)
		}
	}
}

// origin runs a command as on a new machine, with a driver but no compiler, and prints where its kernels came from.
const origin = `origin() { LD_LIBRARY_PATH=$T/driver SHOAL_NVRTC=/nowhere SHOAL_CACHE_DIR=$T/empty NCCL_DEBUG=INFO "$@" 2>&1 |
	sed -n "s|.* modules read from $T/\(.*\), in .*|\1|p" | sort -u; }; `

func TestReleases(t *testing.T) {
	for _, tool := range []string{"make", "cc", "pkg-config"} {
		if _, err := exec.LookPath(tool); err != nil || testing.Short() {
			t.Skipf("needs %s, and is left out of short runs", tool)
		}
	}
	dir := t.TempDir()
	// The CUDA package's stand-ins for NVRTC and the driver take no time and need no GPU.
	run(t, dir, []step{
		{`cd ../internal/device/cuda && mkdir $T/driver &&
			cc -DMINOR=4 -DTARGETS=80,90 -shared -fPIC -o $T/libnvrtc.so.12 testdata/nvrtc.c &&
			grep -ho '"cu[A-Z]\w*"' api.go | sort -u | sed 's/"\(.*\)"/__attribute__((weak)) int \1(void) { return 0; }/' |
			cc -shared -fPIC -o $T/driver/libcuda.so.1 testdata/fake.c testdata/virtual.c -x c -`, ""},
		{`SHOAL_NVRTC=$T/libnvrtc.so.12 make -sC .. dist KERNELS=sm_90 KERNEL_DIR=$T/kernels DIST_DIR=$T >&2 &&
			tar -C $T -xf $T/shoal-*.tar.gz && mv $T/shoal-*/ $T/moved`, ""},
	})
	t.Run("the wheel carries the kernels", func(t *testing.T) { checkWheel(t, dir) })
	t.Run("a moved archive serves programs", func(t *testing.T) { checkArchive(t, dir) })
}

func checkWheel(t *testing.T, dir string) {
	python := cmp.Or(os.Getenv("SHOAL_TEST_BUILD_PYTHON"), "python3")
	if exec.CommandContext(t.Context(), python, "-c", "import hatchling").Run() != nil {
		t.Skipf("%s has no hatchling", python)
	}
	t.Setenv("PYTHON", python)
	t.Setenv("PIP_NO_INDEX", "1")
	t.Setenv("PIP_NO_BUILD_ISOLATION", "0") // which pip reads as its option of that name
	run(t, dir, []step{
		{`make -sC .. -o kernels wheel KERNEL_DIR=$T/kernels DIST_DIR=$T >&2 && "$PYTHON" -m pip install --no-deps --target $T/site $T/*.whl >&2`, ""},
		{origin + `PYTHONPATH=$T/site origin $T/site/bin/shoal bench --device gpu --ranks 1`, "site/shoal/lib/shoal-kernels/sm_90-v12"},
	})
}

func checkArchive(t *testing.T, dir string) {
	run(t, dir, []step{
		{`export PKG_CONFIG_PATH=$T/moved/lib/pkgconfig; pkg-config --modversion nccl rccl &&
			cc -o $T/client testdata/client.c $(pkg-config --cflags --libs shoal) && $T/client`, "2.31.2\n2.31.2\n23102 42 42"},
		{`NCCL_DEBUG=INFO $T/client | grep -c 'Init COMPLETE'`, "2"},

		{origin + `origin $T/client`, "moved/lib/shoal-kernels/sm_90-v12"},
		{`export SHOAL_NVRTC=$T/libnvrtc.so.12 SHOAL_CACHE_DIR= ROCM_PATH=; $T/moved/bin/shoal compile -t sm_80,sm_90 | grep -o '^sm_.*compiled' &&
			ls $T/moved/lib/shoal-kernels`, "sm_80: compiled\nsm_90: already compiled\nsm_80-v12\nsm_90-v12"},
		{`SHOAL_NVRTC=/nowhere $T/moved/bin/shoal compile -t sm_90 -o $T/copied >&2 && ls $T/copied`, "sm_90-v12"},
		{`for file in $T/moved/lib/shoal-kernels/sm_90-v12/*; do echo >>$file; done
			LD_LIBRARY_PATH=$T/driver SHOAL_NVRTC=/nowhere SHOAL_CACHE_DIR=$T/empty $T/client | grep -c 'damaged.*SHOAL_NVRTC'`, "1"},

		{`mkdir -p $T/wheel/lib && cc -shared -fPIC -Wl,-soname,libnccl.so.2 -o $T/wheel/lib/libnccl.so.2 testdata/wheel.c &&
			cc -DPROGRAM -o $T/torch testdata/wheel.c $T/wheel/lib/libnccl.so.2 -Wl,--disable-new-dtags,-rpath,$T/wheel/lib &&
			LD_LIBRARY_PATH=$T/moved/lib $T/torch`, "1"},
		{`$T/moved/bin/shoal run --nccl -- $T/torch`, "23102"},
		{`LD_PRELOAD=$T/wheel/lib/libnccl.so.2 $T/moved/bin/shoal run --nccl -n 2 --no-prefix $T/torch`, "23102\n23102"},
		{`$T/moved/bin/shoal run --nccl sh -c 'test -f $VLLM_NCCL_SO_PATH && exit 5'; echo $?`, "5"},
		{`$T/moved/bin/shoal run --nccl no-such-program; echo $?`, "127"},
		{`mv $T/moved "$T/my tree" && ln -s "$T/my tree/bin/shoal" $T/shoal && $T/shoal run --nccl $T/torch`, "23102"},

		{`make -sC .. -o all install DESTDIR=$T PREFIX=/wheel 2>&1 | grep -c 'another PREFIX'; $T/torch`, "1\n1"},
		{`make -sC .. -o all install PREFIX="$T/my tree" >&2 && $T/shoal run --nccl $T/client`, "23102 42 42"},
	})
}
