package conn

const (
	// A message costs a proxy microseconds, and TCP ten times that. Longer slots than these leave a call of a few MiB
	// too few slices to overlap the kernels with the network.
	networkSlotBytes = 256 << 10
	// With more peers across the network than fewPeers, the slots are half as long.
	fewPeers = 4
	// networkSliceBytes is the length at which copying a message over TCP takes about as long as starting one.
	networkSliceBytes = 32 << 10
)

// NetworkSlotBytes returns the slot of a path across the network, on a rank with so many peers there.
func NetworkSlotBytes(peers int) int {
	if peers > fewPeers {
		return networkSlotBytes / 2
	}
	return networkSlotBytes
}

// fitNetwork sizes the slots across the network, given the most peers that any rank has in memory and across the network.
func (s *Sizes) fitNetwork(inMemory, onNetwork int) {
	if onNetwork == 0 || s.HostPeers != nil {
		return
	}
	// Ranks with peers in memory have many blocks, each with its own queues.
	s.MinSliceBytes, s.NetworkSlotBytes = networkSliceBytes, networkSlotBytes/2
	if inMemory == 0 {
		s.NetworkSlotBytes = NetworkSlotBytes(onNetwork)
		s.SlotBytes = s.NetworkSlotBytes
	}
}
