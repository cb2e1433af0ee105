package plan

// Placement says how ranks lie inside their hosts. It is the same on every rank.
type Placement struct{}
