package plan

// What a GPU can run.
const (
	// MaxPeers is the most ranks that one channel of a program may talk to.
	MaxPeers = 64
	// MaxOperands is the most sources and targets in a step. An engine splits a wider one, unless it has bundles.
	MaxOperands = 384
)

// MostPeers returns how many ranks the program's widest channel talks to.
func (p *Program) MostPeers() (most int) {
	peers := map[int]bool{}
	for _, channel := range p.Channels {
		clear(peers)
		for move := range (&Program{Channels: []Channel{channel}}).Moves() {
			for _, refs := range [][]Ref{move.From, move.To} {
				for _, ref := range refs {
					if ref.Place == Wire {
						peers[ref.Index] = true
					}
				}
			}
		}
		most = max(most, len(peers))
	}
	return most
}
