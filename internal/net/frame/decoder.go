package frame

// Decoder cuts a stream of bytes into frames. The current frame is always at the start of its slot.
type Decoder struct {
	slot   []byte
	filled int
	// diverted counts the bytes of the current frame's data that are not in the slot, but with the caller.
	diverted int
	header   Header
	parsed   bool
}

// NewDecoder returns a decoder for the frames that fit a slot.
func NewDecoder(slot []byte) Decoder { return Decoder{slot: slot} }

// Header returns the current frame's header once it is all there. An error is for good.
func (d *Decoder) Header() (header Header, ok bool, err error) {
	if !d.parsed && d.filled >= HeaderBytes {
		d.header, err = Parse(d.slot, len(d.slot)-HeaderBytes)
		d.parsed = err == nil
	}
	return d.header, d.parsed, err
}

// Missing returns how much of the data is still to come. Header must have succeeded.
func (d *Decoder) Missing() int { return max(0, d.header.Bytes-d.diverted-(d.filled-HeaderBytes)) }

// Data returns the data of a complete frame that was not diverted.
func (d *Decoder) Data() []byte { return d.slot[HeaderBytes:][:d.header.Bytes] }

// Room returns where the next bytes of an incomplete frame go. Until the header is known, guess stands
// for the data's length: too high a guess costs a copy, and too low a one another read.
func (d *Decoder) Room(guess int) []byte {
	if d.parsed {
		guess = d.header.Bytes
	}
	return d.slot[d.filled:min(HeaderBytes+guess, len(d.slot))]
}

// Filled takes in bytes that were written to Room.
func (d *Decoder) Filled(bytes int) { d.filled += bytes }

// Divert makes dst the home of the current frame's data, and returns the part that is still to come.
// Header must have succeeded, and dst must have the data's length and be the same until Release.
func (d *Decoder) Divert(dst []byte) (room []byte) {
	moved := copy(dst[d.diverted:], d.slot[HeaderBytes:d.filled])
	d.filled = HeaderBytes + copy(d.slot[HeaderBytes:], d.slot[HeaderBytes+moved:d.filled])
	d.diverted += moved
	return dst[d.diverted:]
}

// Diverted takes in bytes that were written to what Divert returned.
func (d *Decoder) Diverted(bytes int) { d.diverted += bytes }

// Release drops a complete frame.
func (d *Decoder) Release() {
	d.filled = copy(d.slot, d.slot[HeaderBytes+d.header.Bytes-d.diverted:d.filled])
	d.diverted, d.parsed = 0, false
}
