package bench

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/shoal/shoal"
	"github.com/shoal/shoal/internal/config"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/reduce"
)

// Timing is the outcome of one workload, in place or not, over all ranks.
type Timing struct {
	Microseconds float64
	Wrong        int
	// Loss is zero unless the calls were compressed and checked.
	Loss Squares
}

// Row is the outcome of one workload.
type Row struct {
	Workload
	Choice     shoal.Choice
	OutOfPlace Timing
	InPlace    *Timing // nil if the collective has no such form
}

// Member describes a rank, in fields of fixed size.
type Member struct {
	PID     int64
	Ordinal int64
	UUID    [16]byte
	GPUName [64]byte
}

// Device names the rank's GPU, or says that it has none.
func (m Member) Device() string {
	if name := unix.ByteSliceToString(m.GPUName[:]); name != "" {
		return fmt.Sprintf("device %d %s", m.Ordinal, name)
	}
	return "host memory"
}

// Sweep is one rank of a series of measurements. All ranks make the same calls on theirs.
type Sweep struct {
	Options
	Members   []Member
	Workloads []Workload

	comm    *shoal.Comm
	gpu     *GPU // nil on the host
	device  Device
	memory  []Buffers // for each call of a group
	reports Buffers   // for gather
	salt    uint64
}

// Join makes this process a rank of the sweep that its launcher started.
func Join(ctx context.Context, options Options, rank int) (_ *Sweep, err error) {
	s := &Sweep{Options: options}
	var placement []shoal.CommOption
	if options.Compression == shoal.CompressAuto { // which makes the communicator time its network
		placement = append(placement, shoal.DefaultCompression(shoal.CompressAuto))
	}
	if options.OnGPU {
		if s.gpu, err = OpenGPU(rank); err != nil {
			return nil, err
		}
		placement = append(placement, shoal.OnGPU(s.gpu.Ordinal))
	}
	if s.comm, err = shoal.Init(ctx, placement...); err != nil {
		return nil, err
	}
	if err := s.prepare(ctx); err != nil {
		return nil, errors.Join(err, s.Close())
	}
	return s, nil
}

func (s *Sweep) prepare(ctx context.Context) (err error) {
	s.Workloads, s.device = s.workloads(s.comm.Size()), Host{}
	self := Member{PID: int64(os.Getpid())}
	if s.gpu != nil {
		info := s.gpu.Driver.Info()
		s.device, self.Ordinal, self.UUID = s.gpu, int64(s.gpu.Ordinal), info.UUID
		copy(self.GPUName[:], info.Name)
	}
	if s.reports, err = AllocBuffers(binary.Size(self)*s.comm.Size(), s.device.Alloc); err != nil {
		return err
	}
	for range s.GroupSize {
		memory, err := AllocBuffers(s.MaxBytes+s.Misalignment*reduce.Float64.Size(), s.allocator(ctx))
		if err != nil {
			return err
		}
		s.memory = append(s.memory, memory)
	}
	s.Members, err = gather(ctx, s, self)
	return err
}

// Close leaves the job and frees the buffers.
func (s *Sweep) Close() error {
	err := s.comm.Close()
	if s.gpu != nil {
		err = errors.Join(err, s.gpu.Close())
	}
	return err
}

// AllocBuffers allocates an input and an output of the same length.
func AllocBuffers(bytes int, alloc func(bytes int) (shoal.Buffer, error)) (buffers Buffers, err error) {
	if buffers.Src, err = alloc(max(bytes, 1)); err == nil {
		buffers.Dst, err = alloc(max(bytes, 1))
	}
	return buffers, err
}

func (s *Sweep) allocator(ctx context.Context) func(int) (shoal.Buffer, error) {
	return func(bytes int) (shoal.Buffer, error) {
		if s.Registration == Allocated || s.Registration == Registered && s.gpu == nil {
			return s.comm.Alloc(ctx, shoal.Uint8, bytes)
		}
		buffer, err := s.device.Alloc(bytes)
		if err == nil && s.Registration == Registered {
			err = s.comm.Register(ctx, buffer)
		}
		return buffer, err
	}
}

// SharesGPUWithoutMPS reports whether ranks have to take turns on a device.
func (s *Sweep) SharesGPUWithoutMPS() bool {
	devices := map[[16]byte]bool{}
	for _, member := range s.Members {
		devices[member.UUID] = true
	}
	_, err := os.Stat(filepath.Join(cmp.Or(os.Getenv("CUDA_MPS_PIPE_DIRECTORY"), "/tmp/nvidia-mps"), "control"))
	return s.gpu != nil && len(devices) < len(s.Members) && err != nil
}

// Run times and checks the Workloads in order. Every rank gets the same rows, but for its own transports.
func (s *Sweep) Run(ctx context.Context, report func(Row)) error {
	for _, w := range s.Workloads {
		row, err := s.measureRow(ctx, w)
		if err != nil {
			return err
		}
		report(row)
	}
	return nil
}

func (s *Sweep) measureRow(ctx context.Context, w Workload) (row Row, err error) {
	row.Workload = w
	if row.OutOfPlace, err = s.measure(ctx, w, false, &row.Choice); err != nil || !w.WorksInPlace() {
		return row, err
	}
	inPlace, err := s.measure(ctx, w, true, new(shoal.Choice))
	row.InPlace = &inPlace
	return row, err
}

func (s *Sweep) measure(ctx context.Context, w Workload, inPlace bool, choice *shoal.Choice) (Timing, error) {
	trial := Trial{Workload: w, Rank: s.comm.Rank(), Device: s.device}
	for _, memory := range s.memory {
		from, to := s.Misalignment*w.Type.Size(), memory.Dst.Len()
		shifted := Buffers{Dst: memory.Dst.Sub(from, to), Src: memory.Src.Sub(from, to)}
		trial.Group = append(trial.Group, w.Place(trial.Rank, shifted, inPlace))
	}
	library := Shoal{Comm: s.comm, GPU: s.gpu, Options: Pin(s.Algorithm, s.Protocol)}
	if s.Compression != 0 {
		library.Options = append(library.Options, shoal.WithCompression(s.Compression))
	}
	run := runner{
		Sweep: s, trial: trial,
		call:    library.Bind(ctx, w, trial.Group),
		wait:    func() error { return library.Wait(ctx) },
		barrier: func() error { return s.comm.Barrier(ctx) },
	}
	if _, err := trial.Load(0); err != nil {
		return Timing{}, err
	}
	if err := Sequence(library.Explained(choice).Bind(ctx, w, trial.Group), run.wait)(); err != nil {
		return Timing{}, err
	}
	var loss Loss
	if choice.Compression != 0 {
		run.trial.Loss, loss.Format = &loss, config.CompressionMode(choice.Compression).Format()
		if _, err := run.trial.Load(0); err != nil {
			return Timing{}, err
		}
	}
	microseconds, err := run.time()
	if err != nil {
		return Timing{}, err
	}
	wrong, err := run.check()
	if err != nil {
		return Timing{}, err
	}
	outcomes, err := gather(ctx, s, outcome{microseconds, int64(wrong), loss.Squares})
	if err != nil {
		return Timing{}, err
	}
	return s.Average.combine(outcomes), nil
}

// outcome is one rank's Timing, in fields of fixed size.
type outcome struct {
	Microseconds float64
	Wrong        int64
	Loss         Squares
}

func (a Average) combine(outcomes []outcome) (timing Timing) {
	var times []float64
	var mean float64
	for _, rank := range outcomes {
		times = append(times, rank.Microseconds)
		mean += rank.Microseconds / float64(len(outcomes))
		timing.Wrong += int(rank.Wrong)
		timing.Loss.Errors += rank.Loss.Errors
		timing.Loss.Results += rank.Loss.Results
	}
	timing.Microseconds = [...]float64{RankZero: times[0], Mean: mean, Fastest: slices.Min(times), Slowest: slices.Max(times)}[a]
	return timing
}

// gather returns every rank's value, which is no larger than a Member.
func gather[T any](ctx context.Context, s *Sweep, own T) ([]T, error) {
	encoded, err := binary.Append(nil, binary.NativeEndian, own)
	if err != nil {
		return nil, err
	}
	library := Shoal{Comm: s.comm, GPU: s.gpu}
	w := Workload{Collective: plan.AllGather, Type: reduce.Uint8, Ranks: s.comm.Size(), Count: len(encoded)}
	buffers := w.Place(s.comm.Rank(), s.reports, false)
	if err := s.device.Fill(buffers.Src, encoded); err != nil {
		return nil, err
	}
	if err := library.Bind(ctx, w, []Buffers{buffers})(); err != nil {
		return nil, err
	}
	if err := library.Wait(ctx); err != nil {
		return nil, err
	}
	var received []byte
	err = s.device.Read(buffers.Dst, 1, func(slice []byte) { received = append(received, slice...) })
	all := make([]T, w.Ranks)
	_, decodeErr := binary.Decode(received, binary.NativeEndian, all)
	return all, errors.Join(err, decodeErr)
}
