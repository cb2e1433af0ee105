package nccl

import (
	"debug/elf"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
)

var libraryNames = []string{"libnccl.so.2", "librccl.so.1"}

// inNCCL returns the path of a file of NCCL's own package.
func inNCCL(t *testing.T, name string) string {
	t.Helper()
	prefix := os.Getenv("SHOAL_TEST_NCCL")
	if prefix == "" {
		t.Skip("needs NCCL 2.32: set SHOAL_TEST_NCCL to the folder that holds its include and lib")
	}
	return filepath.Join(prefix, name)
}

func must[T any](value T, err error) func(*testing.T) T {
	return func(t *testing.T) T {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
		return value
	}
}

func openLibrary(t *testing.T, path string) *elf.File {
	t.Helper()
	file := must(elf.Open(path))(t)
	t.Cleanup(func() { _ = file.Close() })
	return file
}

func exports(t *testing.T, path string) map[string]elf.SymBind {
	t.Helper()
	bindings := map[string]elf.SymBind{}
	for _, symbol := range must(openLibrary(t, path).DynamicSymbols())(t) {
		if symbol.Section != elf.SHN_UNDEF && elf.ST_TYPE(symbol.Info) == elf.STT_FUNC {
			bindings[symbol.Name] = elf.ST_BIND(symbol.Info)
		}
	}
	return bindings
}

// A library that needed the core, or a GPU's, would start it in every process that only loads the library.
func TestLibrariesNameThemselvesAndNeedOnlyLibc(t *testing.T) {
	for _, name := range libraryNames {
		file := openLibrary(t, built(t, "lib/"+strings.TrimSuffix(name, filepath.Ext(name))))
		if sonames := must(file.DynString(elf.DT_SONAME))(t); !slices.Equal(sonames, []string{name}) {
			t.Errorf("%s has the SONAME %v", name, sonames)
		}
		for _, needed := range must(file.ImportedLibraries())(t) {
			if !regexp.MustCompile(`^(libc\.|libdl\.|libpthread\.|ld-)`).MatchString(needed) {
				t.Errorf("%s needs %s", name, needed)
			}
		}
	}
}

func TestExports(t *testing.T) {
	want := exports(t, inNCCL(t, "lib/libnccl.so.2"))
	if _, found := want["ncclSetEncryption"]; !found {
		t.Fatal("SHOAL_TEST_NCCL is older than 2.32")
	}
	for _, name := range []string{
		"ncclAllToAll", "ncclAllToAllv", "ncclAlltoAllv", "ncclAllReduceWithBias", "mscclLoadAlgo", "mscclRunAlgo", "mscclUnloadAlgo",
	} {
		want[name], want["p"+name] = elf.STB_WEAK, elf.STB_GLOBAL
	}
	for _, library := range libraryNames {
		got := exports(t, built(t, "lib/"+library))
		for name, binding := range want {
			if own, found := got[name]; !found || own != binding {
				t.Errorf("%s does not export %s as %v", library, name, binding)
			}
		}
		for name := range got {
			if _, found := want[name]; !found && !strings.HasPrefix(name, "_Z12ncclCommDump") {
				t.Errorf("%s also exports %s", library, name)
			}
		}
	}
}

// describer writes a C++ program that prints the value, layout or type of everything that NCCL's header declares.
func describer(header string) string {
	header = regexp.MustCompile(`(?s)/\*.*?\*/|//[^\n]*`).ReplaceAllString(header, "")
	each := func(pattern, text string) [][]string {
		return regexp.MustCompile(pattern).FindAllStringSubmatch(text, -1)
	}
	var body strings.Builder
	// The version differs on purpose, and the dummy only sizes another enum.
	leftOut := regexp.MustCompile(`^NCCL_(MINOR|PATCH|VERSION_CODE)$|_dummy`)
	show := func(macro string, arguments ...string) {
		if !leftOut.MatchString(arguments[0]) {
			fmt.Fprintf(&body, "%s(%s);\n", macro, strings.Join(arguments, ", "))
		}
	}
	for _, constant := range each(`#define (NCCL_\w+) +[-\w]`, header) {
		show("VALUE", constant[1])
	}
	for _, enum := range each(`typedef enum \{([^}]*)\} (\w+);`, header) {
		show("TYPE", enum[2])
		for _, member := range each(`(\w+)\s*=`, enum[1]) {
			show("VALUE", member[1])
		}
	}
	initializers := map[string]string{}
	for _, macro := range each(`#define (\w+_INITIALIZER)[^(]*\((\w+)\)`, header) {
		initializers[macro[2]] = macro[1]
	}
	flattened := regexp.MustCompile(`\s(struct|union) \{[^}]*\} (key|val);`).ReplaceAllString(header, " $2;")
	for _, record := range each(`typedef struct \w* ?\{([^}]*)\} (\w+);`, flattened) {
		show("TYPE", record[2])
		for _, field := range each(`(\w+)(\[\w+\])?;`, record[1]) {
			show("FIELD", record[2], field[1])
			if initializer := initializers[record[2]]; initializer != "" && field[1] != "version" {
				show("INITIAL", record[2], field[1], initializer)
			}
		}
	}
	for _, function := range each(`\b(p?nccl[A-Z]\w+)\([^)]*\);`, header) {
		show("FUNCTION", function[1])
	}
	return `#include <nccl.h>
		#include <cstddef>
		#include <iostream>
		#include <typeinfo>
		template <class T> double number(T value) { return value; }
		template <class T> double number(T* value) { return value != nullptr; }
		#define SAY std::cout << std::fixed
		#define VALUE(name) SAY << #name " = " << number(name) << "\n"
		#define TYPE(name) SAY << #name " takes " << sizeof(name) << ", aligned to " << alignof(name) << "\n"
		#define FIELD(type, name) SAY << #type "." #name " takes " << sizeof(type::name) << " at " << offsetof(type, name) << "\n"
		#define INITIAL(type, name, ...) { type x = __VA_ARGS__; SAY << #type "." #name " = " << number(x.name) << "\n"; }
		#define FUNCTION(f) SAY << #f " is " << typeid(decltype(f)).name() << "\n"
		int main() {` + body.String() + "}\n"
}

// fakeCUDA returns a folder with all that NCCL's headers need of CUDA's.
func fakeCUDA(t *testing.T) string {
	t.Helper()
	folder := t.TempDir()
	for _, name := range []string{"cuda.h", "cuda_fp16.h"} {
		write(t, filepath.Join(folder, name), "")
	}
	write(t, filepath.Join(folder, "cuda_runtime.h"), `#include <stddef.h>
		typedef struct CUstream_st* cudaStream_t;
		typedef struct CUevent_st* cudaEvent_t;
		typedef int CUmemLocationType;`)
	return folder
}

func TestHeaderDeclaresWhatNCCLsDoes(t *testing.T) {
	folder := fakeCUDA(t)
	source := write(t, filepath.Join(folder, "describe.cc"), describer(string(must(os.ReadFile(inNCCL(t, "include/nccl.h")))(t))))
	describe := func(headers string) []string {
		program := filepath.Join(folder, "describe")
		run(t, "g++", "-w", "-DNCCL_OS_LINUX", "-I"+headers, "-I"+folder, "-o", program, source)
		return strings.Split(run(t, program), "\n")
	}
	ours, theirs := describe(built(t, "include")), describe(inNCCL(t, "include"))
	for _, sample := range []string{
		"NCCL_SPLIT_NOCOLOR = -1.", "ncclFloat8e5m2 = 11.", "ncclConfig_t.nvlsHostMode takes 4 at 112", "ncclConfigExt_t.val takes",
		"ncclUniqueId takes 128", "ncclCollConfig_t.forceAlgSelection = 1.", "pncclScatterConfig is",
	} {
		if !slices.ContainsFunc(theirs, func(line string) bool { return strings.HasPrefix(line, sample) }) {
			t.Errorf("the description of NCCL's header lacks %q", sample)
		}
	}
	for i := range theirs {
		if ours[i] != theirs[i] {
			t.Errorf("in Shoal %s, but in NCCL %s", ours[i], theirs[i])
		}
	}
	t.Logf("compared %d facts", len(theirs)-1)
}

// The structs of the device API are in no header of Shoal's, so only a program built with NCCL's can check them.
func TestProgramBuiltForNCCLFindsNoDeviceAPI(t *testing.T) {
	program, libraries := filepath.Join(t.TempDir(), "properties"), built(t, "lib")
	run(t, "cc", "-o", program, "-I"+inNCCL(t, "include"), "-I"+fakeCUDA(t), "testdata/properties.c", "-L"+libraries, "-lnccl")
	run(t, append(withoutGPU, "LD_LIBRARY_PATH="+libraries, program)...)
}

func TestRCCLHeaderTakesHIPStreams(t *testing.T) {
	folder := t.TempDir()
	source := write(t, filepath.Join(folder, "client.cc"), `#include <rccl/rccl.h>
		#include <string>
		#include <unordered_map>
		ncclResult_t ncclCommDump(ncclComm_t, std::unordered_map<std::string, std::string>&);
		int main() {
			hipStream_t stream = static_cast<struct ihipStream_t*>(nullptr);
			std::unordered_map<std::string, std::string> entries;
			return ncclAllToAll(nullptr, nullptr, 0, ncclFp8E4M3, nullptr, stream) != ncclCommDump(nullptr, entries);
		}`)
	program, libraries := filepath.Join(folder, "client"), built(t, "lib")
	run(t, "g++", "-Wall", "-Wextra", "-pedantic", "-Werror", "-o", program, "-I"+built(t, "include"), source, "-L"+libraries, "-lrccl")
	run(t, "LD_LIBRARY_PATH="+libraries, program)
}

// Programs such as rccl-tests use the runtime's types without including its headers.
func TestRCCLHeaderIncludesHIPs(t *testing.T) {
	folder := t.TempDir()
	run(t, "mkdir", filepath.Join(folder, "hip"))
	write(t, filepath.Join(folder, "hip/hip_runtime.h"), "typedef void *hipStream_t, *hipEvent_t;")
	write(t, filepath.Join(folder, "hip/hip_fp16.h"), "struct half {};")
	source := write(t, filepath.Join(folder, "client.cc"), "#include <rccl/rccl.h>\nhalf value;")
	run(t, "g++", "-fsyntax-only", "-D__HIP_PLATFORM_AMD__", "-I"+built(t, "include"), "-I"+folder, source)
}
