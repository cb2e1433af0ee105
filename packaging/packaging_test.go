// Package packaging tests what make install and make dist produce.
package packaging

import (
	"os"
	"os/exec"
	"strings"
	"testing"
)

func TestAMovedTreeServesPrograms(t *testing.T) {
	for _, tool := range []string{"make", "cc", "pkg-config"} {
		if _, err := exec.LookPath(tool); err != nil || testing.Short() {
			t.Skipf("needs %s, and is left out of short runs", tool)
		}
	}
	dir := t.TempDir()
	for _, step := range []struct{ script, want string }{
		{`make -sC .. dist KERNELS= DIST_DIR=$T >&2 && tar -C $T -xf $T/shoal-*.tar.gz && mv $T/shoal-*/ $T/moved`, ""},
		{`export PKG_CONFIG_PATH=$T/moved/lib/pkgconfig; pkg-config --modversion nccl rccl &&
			cc -o $T/client testdata/client.c $(pkg-config --cflags --libs shoal) && $T/client`, "2.31.2\n2.31.2\n23102 42 42"},
		{`NCCL_DEBUG=INFO $T/client | grep -c 'Init COMPLETE'`, "2"},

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
	} {
		var stderr strings.Builder
		cmd := exec.CommandContext(t.Context(), "sh", "-c", step.script)
		// The client's buffers are in host memory, which needs no GPU.
		cmd.Env, cmd.Stderr = append(os.Environ(), "T="+dir, "CUDA_VISIBLE_DEVICES="), &stderr
		if got, err := cmd.Output(); err != nil || strings.TrimSpace(string(got)) != step.want {
			t.Fatalf("%s\ngot %q, %v, want %q\n%s", step.script, got, err, step.want, &stderr)
		}
	}
}
