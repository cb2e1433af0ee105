package gather

// Seated reports whether a rank has taken its seat, even if it has left since.
func (t *Table) Seated(rank int) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	_, seated := t.seated[rank]
	return seated
}

// Outcome returns the number of seats of a table that has ended, and the error that its ranks got.
func (t *Table) Outcome() (size int, _ error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.first.Size, decodeFault(t.fault.encode(), t.first.Size)
}

// missing names the ranks that the round still lacks. It needs the lock.
func (t *Table) missing() fault {
	missing := fault{cause: causeMissing}
	for rank := range t.first.Size {
		if _, ok := t.parts[rank]; !ok {
			missing.ranks = append(missing.ranks, rank)
		}
	}
	return missing
}
