package shoal

import (
	"github.com/shoal/shoal/internal/comm"
	"github.com/shoal/shoal/internal/config"
)

// Compression trades precision for fewer bytes on the links. It applies to AllReduce and ReduceScatter with
// Sum or Avg, and to AllGather and AllToAll, on Float32, BFloat16 and Float16. Other calls, those with
// [PreMultiply] and those of a lone rank are exact whatever it says. All ranks still get the same bits.
//
// The zero value leaves the choice to the communicator, and then to the settings. By default it is off.
type Compression uint8

// The choices. Every format sends 32 elements as 32 codes and a scale. FP8 (E4M3) keeps small values that lie
// beside large ones; Int8 is four times as precise where there are no outliers. Int6 and Int4 are shorter and
// coarser. Auto is FP8 over links slow enough to gain from it, and otherwise off.
const (
	CompressOff  = Compression(config.CompressOff)
	CompressFP8  = Compression(config.CompressFP8)
	CompressInt8 = Compression(config.CompressInt8)
	CompressInt6 = Compression(config.CompressInt6)
	CompressInt4 = Compression(config.CompressInt4)
	CompressAuto = Compression(config.CompressAuto)
)

func (c Compression) String() string { return config.CompressionMode(c).String() }

// WithCompression overrides the communicator's choice, at any size. Every rank must pass the same. A
// compressed call has one algorithm and protocol, whatever else asks for another.
func WithCompression(c Compression) Option {
	return Option{kind: compressionOption, number: uintptr(c)}
}

// DefaultCompression overrides SHOAL_LOW_PRECISION for a communicator and those made from it. Like that
// setting, it leaves calls below SHOAL_LOW_PRECISION_MIN_BYTES exact. Every rank must pass the same.
func DefaultCompression(c Compression) CommOption {
	return CommOption{comm.JoinOption{Compression: config.CompressionMode(c)}}
}
