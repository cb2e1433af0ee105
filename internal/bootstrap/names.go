package bootstrap

import (
	"context"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/shoal/shoal/internal/bootstrap/launcher"
	"github.com/shoal/shoal/internal/config"
	"github.com/shoal/shoal/internal/fault"
)

// People know a rank by its number in the whole job, and a group by the name that the program gave it. Every message
// gets them from this file. A rank that joins claims a number in some job, and the claims count if all name the same
// job and no number twice. Otherwise the group is a job of its own. A subgroup inherits the outcome.

// jobPlace is a rank's number among the ranks of a job.
type jobPlace struct {
	job  string // empty if none is known
	rank int
}

func launchPlace(rank, size int) jobPlace { return jobPlace{"launch of " + strconv.Itoa(size), rank} }

type placeKey struct{}

func withPlace(ctx context.Context, place jobPlace) context.Context {
	return context.WithValue(ctx, placeKey{}, place)
}

// WithJobRank returns a context under which a rank joins with the number that the program knows it by.
func WithJobRank(ctx context.Context, rank int) context.Context {
	return withPlace(ctx, jobPlace{"program", rank})
}

// claimPlace asks the program, then the launcher, and then the largest group that the process is in.
func claimPlace(ctx context.Context, realm int) jobPlace {
	if place, given := ctx.Value(placeKey{}).(jobPlace); given {
		return place
	}
	if rank, size, known := launcher.Place(config.Getenv); known && size > 1 {
		return launchPlace(rank, size)
	}
	return openGroups.widestPlace(realm)
}

// settlePlaces decides, as every member does, whether the claims count, and which members are workers of their own.
func (g *Group) settlePlaces() {
	name, claimed, perProcess := g.Name(), map[int]bool{}, map[string]int{}
	for _, m := range g.members {
		if perProcess[m.processToken]++; m.place.job != "" && m.place.job == g.members[0].place.job {
			claimed[m.place.rank] = true
		}
	}
	for rank := range g.members {
		m := &g.members[rank]
		if stray := len(g.members) == 1 && m.place.job == ""; m.worker == "" && (perProcess[m.processToken] > 1 || stray) {
			m.worker = name + "/" + strconv.Itoa(rank)
		}
		if len(claimed) < len(g.members) {
			m.place = jobPlace{name, rank}
		}
		g.renumbered = g.renumbered || m.place.rank != rank
	}
}

// groupList holds the groups that are open in this process.
type groupList struct {
	mu     sync.Mutex
	groups []*Group
}

var openGroups groupList

func (l *groupList) add(g *Group) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.groups = append(l.groups, g)
}

func (l *groupList) remove(g *Group) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.groups = slices.DeleteFunc(l.groups, func(other *Group) bool { return other == g })
}

func (l *groupList) widestPlace(realm int) (place jobPlace) {
	l.mu.Lock()
	defer l.mu.Unlock()
	size := 0
	for _, g := range l.groups {
		if self := g.members[g.rank]; self.worker == "" && self.realm == realm && g.Size() > size {
			place, size = self.place, g.Size()
		}
	}
	return place
}

// longestLabel keeps names from crowding the facts out of a message.
const longestLabel = 100

// CleanLabel makes any bytes a name that every format can carry.
func CleanLabel(label string) string {
	return strings.ToValidUTF8(label[:min(len(label), longestLabel)], "?")
}

// SetLabel gives the group the name that the program knows it by.
func (g *Group) SetLabel(label string) { g.label.Store(new(CleanLabel(label))) }

// Label is empty unless the program has named the group.
func (g *Group) Label() string {
	if label := g.label.Load(); label != nil {
		return *label
	}
	return ""
}

// Title is what messages call the group. It is empty for one that has no label, and whose numbers are the job's.
func (g *Group) Title() string {
	if label := g.Label(); label != "" || !g.renumbered {
		return label
	}
	return g.Name()
}

// Worker is the same for the ranks, of different groups, that one thread of control holds: a process, or one of the
// ranks that a process has made together, with those that were split from it. Groups with different secrets
// have no worker in common, so that one job hears nothing of another.
func (g *Group) Worker(rank int) string {
	m := &g.members[rank]
	return m.processToken + strconv.Itoa(m.realm) + "/" + m.worker
}

// Who names a rank in full, as in: rank 3 (group "eval", member 1, node7, pid 19597).
func (g *Group) Who(rank int) fault.Culprit {
	who := g.Mention(rank)
	if g != nil && g.checkRank(rank) == nil {
		who.Host, who.PID = g.peers[rank].Hostname, g.peers[rank].PID
	}
	return who
}

// Mention is Who without the host and the pid.
func (g *Group) Mention(rank int) fault.Culprit {
	if g == nil || g.checkRank(rank) != nil {
		return fault.Culprit{Rank: rank, JobRank: rank}
	}
	return fault.Culprit{Rank: rank, JobRank: g.members[rank].place.rank, Group: g.Title()}
}

// Subject names this rank at the start of a sentence.
func (g *Group) Subject() string { return g.Mention(g.rank).Subject() }

// Translate turns each "rank 1" of a text about this group into its Mention. It leaves what Who and Mention wrote.
func (g *Group) Translate(text string) string {
	if g.Title() == "" {
		return text
	}
	return fault.Translate(text, g.Mention)
}

// describe is Who in the form of this package's errors.
func (g *Group) describe(rank int) string {
	if g.Title() == "" {
		return g.members[rank].describe(rank)
	}
	return g.Who(rank).String()
}
