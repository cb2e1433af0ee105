package rendezvous

import "github.com/shoal/shoal/internal/bootstrap/wire"

// answerFrameBytes is the length at which a new frame starts, so that relays pass on one while they read the next.
const answerFrameBytes = 256 << 10

// answerFrames lists the messages in rank order. Most ranks say what another has said, and then the answer
// has only that rank's number, plus one, in place of a zero and the message.
func answerFrames(parts map[int][]byte) (frames [][]byte) {
	var e wire.Encoder
	firstToSay := map[string]int{}
	for rank := range len(parts) {
		if first, said := firstToSay[string(parts[rank])]; said {
			e.Int(first + 1)
		} else {
			firstToSay[string(parts[rank])] = rank
			e.Int(0)
			e.Bytes(parts[rank])
		}
		if len(e) >= answerFrameBytes || rank == len(parts)-1 {
			frames, e = append(frames, wire.Frame(answerFrame, e)), e[:0]
		}
	}
	return frames
}

// appendAnswer appends the messages in one frame's body to those before it, up to size in all.
func appendAnswer(parts [][]byte, body []byte, size int) ([][]byte, error) {
	d := wire.NewDecoder(body)
	for d.More() && len(parts) < size {
		if same := d.Int(len(parts)); same > 0 {
			parts = append(parts, parts[same-1])
		} else {
			parts = append(parts, d.Bytes())
		}
	}
	return parts, d.Err()
}
