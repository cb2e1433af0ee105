// Package softroce runs tests on real verbs without RDMA hardware, in an emulated machine. It has two Soft-RoCE
// adapters, rxe0 and rxe1, with a cable between them and no other network.
package softroce

import (
	"bytes"
	"context"
	_ "embed"
	"flag"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"time"
)

const (
	insideVariable = "SHOAL_TEST_INSIDE_GUEST"
	// lifetime is for a host that is very busy.
	lifetime = 8 * time.Minute
)

//go:embed init.sh
var initScript []byte

// Inside reports whether this process runs in the guest.
func Inside() bool { return os.Getenv(insideVariable) != "" }

// Require skips the test where there is no guest.
func Require(t *testing.T) {
	t.Helper()
	if _, err := os.Stat(filepath.Join(os.Getenv("SHOAL_TEST_RDMA_GUEST"), "kernel")); err != nil || runtime.GOARCH != "amd64" {
		t.Skip("needs the Soft-RoCE guest, on amd64: run .ci/install rdma, and set SHOAL_TEST_RDMA_GUEST")
	}
	if testing.Short() {
		t.Skip("boots an emulated machine, which -short leaves out")
	}
}

// Guest says what a test needs in the guest.
type Guest struct {
	// Folders of the host appear at the same paths, read-only, as do /usr and the test's own.
	Folders []string
	// Variables are the whole environment, but for PATH.
	Variables []string
}

// Run boots the guest, and runs the calling top-level test in it.
func (g Guest) Run(t *testing.T) {
	t.Helper()
	Require(t)
	self, err := os.Executable()
	must(t, err)
	installed, folders := os.Getenv("SHOAL_TEST_RDMA_GUEST"), append([]string{"/usr", filepath.Dir(self)}, g.Folders...)
	pattern := "^" + t.Name() + "$"
	if _, subtests, ok := strings.Cut(flag.Lookup("test.run").Value.String(), "/"); ok {
		pattern += "/" + subtests
	}
	command := append([]string{"env", "-i", insideVariable + "=1", "PATH=/usr/bin:/usr/sbin", "HOME=/tmp"}, g.Variables...)
	command = append(command, self, "-test.v", "-test.run", pattern, "-test.timeout", (lifetime - time.Minute).String())

	arguments := []string{
		"-accel", "tcg", "-cpu", "Nehalem", "-m", "3G", "-nodefaults", "-nic", "none", "-display", "none", "-serial", "stdio", "-no-reboot",
		"-kernel", filepath.Join(installed, "kernel"), "-initrd", firstFiles(t, installed, folders, command),
		"-append", "console=ttyS0 quiet loglevel=1 panic=-1 mitigations=off",
	}
	for i, folder := range folders {
		arguments = append(arguments, "-virtfs",
			fmt.Sprintf("local,mount_tag=share%d,path=%s,readonly=on,security_model=none,multidevs=remap", i, strings.ReplaceAll(folder, ",", ",,")))
	}
	ctx, cancel := context.WithTimeout(t.Context(), lifetime)
	defer cancel()
	qemu := exec.CommandContext(ctx, "qemu-system-x86_64", arguments...)
	runtime.LockOSThread() // Pdeathsig follows the thread that started the process
	defer runtime.UnlockOSThread()
	qemu.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	console, err := qemu.CombinedOutput()
	t.Logf("the guest's console:\n%s", console)
	if err != nil || !bytes.Contains(console, []byte("--- PASS: "+t.Name()+" ")) || !bytes.Contains(console, []byte("the guest's status is 0")) {
		t.Errorf("the test did not pass in the guest, whose emulator ended with %v", err)
	}
}

// firstFiles writes the guest's initramfs, and returns its path.
func firstFiles(t *testing.T, installed string, folders, command []string) string {
	var archive cpio
	busybox, err := os.ReadFile("/bin/busybox")
	must(t, err)
	for _, folder := range []string{"bin", "modules"} {
		archive.add(folder, syscall.S_IFDIR, nil)
	}
	archive.add("bin/busybox", syscall.S_IFREG, busybox)
	archive.add("init", syscall.S_IFREG, initScript)
	archive.add("shares", syscall.S_IFREG, []byte(strings.Join(folders, "\n")+"\n"))
	var script []byte
	for _, word := range command {
		script = fmt.Appendf(script, "'%s' ", strings.ReplaceAll(word, "'", `'\''`))
	}
	archive.add("command", syscall.S_IFREG, script)
	modules, err := fs.Glob(os.DirFS(installed), "modules/*")
	must(t, err)
	for _, name := range modules {
		module, err := os.ReadFile(filepath.Join(installed, name))
		must(t, err)
		archive.add(name, syscall.S_IFREG, module)
	}
	archive.add("TRAILER!!!", 0, nil)
	path := filepath.Join(t.TempDir(), "initramfs")
	must(t, os.WriteFile(path, archive, 0o600))
	return path
}

// cpio is an archive in the "new ASCII" format.
type cpio []byte

func (c *cpio) add(name string, kind int, content []byte) {
	*c = append(*c, "070701"...)
	for _, field := range [13]int{0: len(*c), 1: kind | 0o755, 4: 1, 6: len(content), 11: len(name) + 1} {
		*c = fmt.Appendf(*c, "%08x", field)
	}
	for _, part := range [][]byte{append([]byte(name), 0), content} {
		*c = append(*c, part...)
		*c = append(*c, make([]byte, -len(*c)&3)...)
	}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
