package cdna

import (
	"bytes"
	"cmp"
	"debug/elf"
	"encoding/binary"
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"unsafe"

	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/dl"
	"github.com/shoal/shoal/internal/memory"
)

// program is the twin of Program in native/wave.h.
type program struct {
	instructions, count, ran, image, tickNanoseconds uintptr
}

// entry is the twin of Entry in native/interpreter.cc.
type entry struct {
	program, firstInstruction, argumentBytes, sharedBytes, stackBytes, properties, userRegisters uintptr
}

// descriptor is the 64 bytes at a kernel's symbol NAME.kd.
type descriptor struct {
	SharedBytes, StackBytes, _, _ uint32
	EntryDistance                 int64
	_                             [24]byte
	Resources1, Resources2        uint32
	Properties, PreloadedWords    uint16
	_                             uint32
}

// function is the instructions from first up to end, without the padding after them.
type function struct {
	name       string
	first, end int
}

// module is an object that is ready to run. The interpreter holds addresses into it.
type module struct {
	program      program
	instructions []instruction
	functions    []function
	ran, image   []byte
	symbols      map[string]elf.Symbol
	kernels      map[string]driver.Kernel
}

func addressOf[T any](values []T) uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(values))) }

// readObject lays the code out as a loader would, since kernels find their constants by their distance.
func (m *module) readObject(code []byte) error {
	file, err := elf.NewFile(bytes.NewReader(code))
	if err != nil {
		return err
	}
	if file.Section(".rela.dyn") != nil {
		return errors.New("the interpreter applies no relocations")
	}
	for _, p := range file.Progs {
		if p.Type == elf.PT_LOAD {
			m.image = append(m.image, make([]byte, int(p.Vaddr+p.Memsz)-len(m.image))...)
			copy(m.image[p.Vaddr:], code[p.Off:][:p.Filesz])
		}
	}
	symbols, err := file.Symbols()
	m.symbols = map[string]elf.Symbol{}
	for _, symbol := range symbols {
		m.symbols[symbol.Name] = symbol
	}
	return err
}

// readListing takes lines of the forms "ADDRESS <FUNCTION>:" and "\tINSTRUCTION // ADDRESS: ENCODING". It names every
// instruction that the interpreter would not know.
func (m *module) readListing(listing string, t target) error {
	unknown := map[string]bool{}
	var current elf.Symbol
	var branches []int
	for line := range strings.Lines(listing) {
		text, comment, isInstruction := strings.Cut(line, "// ")
		if _, label, found := strings.Cut(line, " <"); found && !isInstruction {
			current = m.symbols[strings.TrimSuffix(label, ">:\n")]
			m.functions = append(m.functions, function{current.Name, len(m.instructions), len(m.instructions)})
		}
		digits, _, _ := strings.Cut(comment, ":")
		address, err := strconv.ParseUint(digits, 16, 32)
		if err != nil || address >= current.Value+current.Size {
			continue
		}
		in, name, err := parseInstruction(text, t)
		if in.opcode = findOpcode(name); in.opcode.run == 0 {
			unknown["unknown opcode "+name] = true
		} else if err != nil {
			unknown[fmt.Sprint(name, ": ", err)] = true
		}
		if isBranch(name) {
			branches = append(branches, len(m.instructions))
		}
		in.address = uint32(address)
		m.instructions = append(m.instructions, in)
		m.functions[len(m.functions)-1].end++
	}
	if len(unknown) > 0 {
		return fmt.Errorf("teach the interpreter these: %s", strings.Join(slices.Sorted(maps.Keys(unknown)), "; "))
	}
	for _, i := range branches { // from words to instructions, both counted from the next one
		branch := &m.instructions[i]
		to, err := m.indexOf(int64(branch.address) + 4 + 4*int64(branch.offsets[0]))
		if err != nil {
			return err
		}
		branch.offsets[0] = int32(to - i - 1)
	}
	return nil
}

// A kernel's own argument is the first in its notes, before the runtime's hidden ones.
var kernelNote = regexp.MustCompile(`(?s)\.args:.*?\.size: +(\d+).*?\.symbol: +(\w+)\.kd`)

// readKernels makes each kernel known to the interpreter.
func (m *module) readKernels(notes string) error {
	frame := dl.NewFrame()
	defer frame.Release()
	m.kernels = map[string]driver.Kernel{}
	for _, match := range kernelNote.FindAllStringSubmatch(notes, -1) {
		argumentBytes, _ := strconv.Atoi(match[1])
		name := match[2]
		e, err := m.entryOf(name, argumentBytes)
		if err != nil {
			return fmt.Errorf("kernel %s: %w", name, err)
		}
		m.kernels[name] = driver.Kernel(frame.Call(exports.kernel, frame.Stage(memory.Bytes([]entry{e})), frame.CString(name)))
	}
	return nil
}

func (m *module) indexOf(address int64) (int, error) {
	i, found := slices.BinarySearchFunc(m.instructions, address, func(in instruction, address int64) int {
		return cmp.Compare(int64(in.address), address)
	})
	if !found {
		return 0, fmt.Errorf("there is no instruction at %#x", address)
	}
	return i, nil
}

func (m *module) entryOf(kernel string, argumentBytes int) (entry, error) {
	symbol := m.symbols[kernel+".kd"]
	var d descriptor
	if _, err := binary.Decode(m.image[symbol.Value:], binary.LittleEndian, &d); err != nil {
		return entry{}, err
	}
	// From bit 12 come the rounding of float32 and of the other floats, and then what they do with denormals.
	const nearestWithDenormals = 0xf0
	if mode := uint8(d.Resources1 >> 12); mode != nearestWithDenormals || d.PreloadedWords != 0 {
		return entry{}, fmt.Errorf("it asks for the float mode %#x, or for arguments in registers", mode)
	}
	first, err := m.indexOf(int64(symbol.Value) + d.EntryDistance)
	return entry{
		program: uintptr(unsafe.Pointer(&m.program)), firstInstruction: uintptr(first), argumentBytes: uintptr(argumentBytes),
		sharedBytes: uintptr(d.SharedBytes), stackBytes: uintptr(d.StackBytes),
		properties: uintptr(d.Properties), userRegisters: uintptr(d.Resources2 >> 1 & 31),
	}, err
}
