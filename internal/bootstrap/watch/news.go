package watch

import (
	"math"
	"slices"

	"github.com/shoal/shoal/internal/bootstrap/wire"
)

// MaxMessage is the most bytes in a final status or an announcement.
const MaxMessage = 64 << 10

// keptAnnouncements is how many announcements are repeated to a new link. Departures are all kept.
const keptAnnouncements = 64

// mostOfATopic is how many announcements of one topic a rank passes on.
const mostOfATopic = 16

// The kinds of frame on a link.
const (
	pingFrame = iota + 1
	pongFrame
	departureFrame
	announcementFrame
	gossipFrame
	statusFrame
	goodbyeFrame
)

var ping, pong = wire.Frame(pingFrame, nil), wire.Frame(pongFrame, nil)

// Departure says that a rank is gone. With nothing else set, its process ended without a goodbye.
type Departure struct {
	Rank   int
	Closed bool // it said goodbye
	Silent bool // it is frozen or cut off
	// Connection names one that was reset and cannot be made again, though the rank was not seen to exit.
	Connection string
	// FinalStatus is the same slice for all ranks that gave the same bytes.
	FinalStatus []byte
}

// frame is for a departure without a goodbye.
func (d Departure) frame() []byte {
	var e wire.Encoder
	e.Int(d.Rank)
	e.Bool(d.Silent)
	e.Text(d.Connection)
	return wire.Frame(departureFrame, e)
}

func decodeDeparture(body []byte, size int) (Departure, error) {
	d := wire.NewDecoder(body)
	return Departure{Rank: d.Int(size - 1), Silent: d.Bool(), Connection: d.Text()}, d.Err()
}

type announcement struct {
	origin int
	number uint64 // from 1, for each origin
	topic  int
	text   string
}

func (a announcement) frame() []byte {
	var e wire.Encoder
	e.Int(a.origin)
	e.Uint(a.number)
	e.Int(a.topic)
	e.Text(a.text)
	return wire.Frame(announcementFrame, e)
}

func decodeAnnouncement(body []byte, size int) (announcement, error) {
	d := wire.NewDecoder(body)
	return announcement{d.Int(size - 1), d.Uint(), d.Int(math.MaxInt32), d.Text()}, d.Err()
}

// history holds the frames that a rank has passed on, in order, apart from goodbyes.
type history struct {
	frames        [][]byte
	announcements int
}

func (h *history) add(frame []byte) {
	isAnnouncement := func(frame []byte) bool { return frame[0] == announcementFrame }
	h.frames = append(h.frames, frame)
	if !isAnnouncement(frame) {
		return
	}
	if h.announcements < keptAnnouncements {
		h.announcements++
		return
	}
	oldest := slices.IndexFunc(h.frames, isAnnouncement)
	h.frames = slices.Delete(h.frames, oldest, oldest+1)
}
