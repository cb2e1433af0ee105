package rendezvous

// Joined reports whether a rank has joined, even if it has left since.
func (s *Server) Joined(rank int) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	_, joined := s.joined[rank]
	return joined
}

// Outcome returns the number of ranks of a rendezvous that has ended, and the error that its ranks got.
func (s *Server) Outcome() (size int, _ error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.first.Size, decodeFault(s.fault.encode(), s.first.Size)
}

// missing names the ranks that the round still lacks. It needs the lock.
func (s *Server) missing() fault {
	missing := fault{cause: causeMissing}
	for rank := range s.first.Size {
		if _, ok := s.parts[rank]; !ok {
			missing.ranks = append(missing.ranks, rank)
		}
	}
	return missing
}
