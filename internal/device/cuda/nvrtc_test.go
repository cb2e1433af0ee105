package cuda

import (
	"errors"
	"log/slog"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/shoal/shoal/internal/device/codecache"
	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/device/driver/drivertest"
	"github.com/shoal/shoal/internal/device/driverapi"
)

// fakeNVRTC returns a folder with a build of testdata/nvrtc.c.
func fakeNVRTC(t *testing.T, minor, targets string) string {
	if _, err := exec.LookPath("cc"); err != nil {
		t.Skip("needs a C compiler")
	}
	folder := t.TempDir()
	command := exec.Command("cc", "-DMINOR="+minor, "-DTARGETS="+targets, "-shared", "-fPIC",
		"-o", filepath.Join(folder, "libnvrtc.so.12"), "testdata/nvrtc.c")
	command.Stderr = os.Stderr
	check(t, command.Run())
	return folder
}

func TestOldCompilerTriesTheFamilyThenTheNextLibrary(t *testing.T) {
	folders := []string{fakeNVRTC(t, "4", "80,86,90"), fakeNVRTC(t, "8", "80,86,89,90,100,101,120")}
	compile := func(target string) (string, error) {
		tools := toolchain(target, 12)
		tools.Find = func(string) (*driverapi.Compiler, error) { return wanted{target, 12}.search(folders) }
		entry, err := tools.Compile(drivertest.SourceModule(t, ""), driver.Options{CacheDir: t.TempDir()})
		return strings.Replace(string(entry.Code), targetFlag, "", 1), err
	}
	for target, want := range map[string]string{
		"sm_86": "12.4 sm_86", "sm_89": "12.4 sm_80", "sm_100": "12.8 sm_100", "sm_103": "12.8 sm_100", "sm_121": "12.8 sm_120",
	} {
		if got, err := compile(target); got != want || err != nil {
			t.Errorf("%s gave %q, %v; want %q", target, got, err, want)
		}
	}
	_, err := compile("sm_110")
	drivertest.ExpectError(t, err, ErrNoCompiler, "pip install", "sm_110 is newer than this NVRTC", folders[0], folders[1], "12.8")
	_, err = wanted{"sm_100", 12}.find(filepath.Join(folders[0], "libnvrtc.so.12"))
	drivertest.ExpectError(t, err, ErrNoCompiler, "SHOAL_NVRTC", "sm_100 is newer than this NVRTC")
}

func TestRealCompilerBuildsForTheFamily(t *testing.T) {
	_, log, err := Compile(drivertest.Module(t), "sm_99", withCompiler(t))
	check(t, err)
	if !strings.Contains(log, "'sm_90'") {
		t.Errorf("the log does not name the family's target: %s", log)
	}
}

func TestCodeOnDiskNeedsNoCompilerUnlessTheDriverRefusesIt(t *testing.T) {
	const targets = "80,86,90"
	good, refused := fakeNVRTC(t, "4", targets), fakeNVRTC(t, "9", targets)
	modules := []driver.Module{drivertest.SourceModule(t, "")}
	precompile := func(compiler, target string) string {
		folder := t.TempDir()
		_, err := toolchain(target, 0).Precompile(modules, driver.Options{Compiler: compiler, CacheDir: folder})
		check(t, err)
		return folder
	}
	library := fakeLibrary(t, "-DCAPABILITY=8", "-DATTRIBUTE=76") // sm_81
	load := func(compiler, folder string) (string, error) {
		system, err := open(library)
		check(t, err)
		d, err := system.Open(0)
		check(t, err)
		var log strings.Builder
		_, err = d.Load(modules, driver.Options{Compiler: compiler, CacheDir: folder, Log: slog.New(slog.NewTextHandler(&log, nil))})
		return log.String(), err
	}
	wantLoad := func(compiler, folder, want string) {
		t.Helper()
		if log, err := load(compiler, folder); err != nil || !strings.Contains(log, want) {
			t.Errorf("got %v and the log %q, want %q", err, log, want)
		}
	}
	const none = "/nowhere/libnvrtc.so"
	folder := precompile(good, "sm_80")
	wantLoad(none, folder, "read from "+folder+"/sm_80-v12")
	_, err := load(none, precompile(good, "sm_90"))
	drivertest.ExpectError(t, err, ErrNoCompiler, "not compiled for sm_81")

	folder = precompile(refused, "sm_80")
	_, err = load(none, folder)
	drivertest.ExpectError(t, err, ErrNoCompiler, "the driver refused "+folder)
	_, err = load(refused, folder)
	drivertest.ExpectError(t, err, nil, "loading test.cu", "cuModuleLoadData")
	wantLoad(good, folder, "1 modules compiled")
	wantLoad(none, folder, "read from "+folder+"/sm_81-v12")
}

// A rank that is bound to one core compiles the second module while another rank is busy with the first.
func TestRanksShareTheCompiling(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	d, err := fakeDevice(t)
	check(t, err)
	modules := []driver.Module{drivertest.SourceModule(t, "// first"), drivertest.SourceModule(t, "// second")}
	var keys []codecache.Key
	for _, module := range modules {
		source, err := codecache.Read(module, compilerFlags("sm_90")...)
		check(t, err)
		keys = append(keys, source.Key())
	}
	options := driver.Options{Compiler: fakeNVRTC(t, "4", "90"), CacheDir: t.TempDir()}
	cache, loaded := codecache.Cache{Dir: options.CacheDir, Target: "sm_90"}, make(chan error)
	_, err = cache.Get(keys[0], func() (codecache.Entry, error) {
		go func() {
			_, err := d.Load(modules, options)
			loaded <- err
		}()
		for start := time.Now(); !cache.Has(keys[1], 12); time.Sleep(time.Millisecond) {
			if time.Since(start) > time.Minute {
				return codecache.Entry{}, errors.New("the other rank only waited")
			}
		}
		return codecache.Entry{Code: []byte("theirs"), Generation: 12}, nil
	})
	check(t, errors.Join(err, <-loaded))
	if entry, _ := cache.Find(keys[0]); string(entry.Code) != "theirs" {
		t.Errorf("the first module was compiled twice: its code is %q", entry.Code)
	}
}
