package status

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/shoal/shoal/internal/bootstrap"
	"github.com/shoal/shoal/internal/bootstrap/socket"
	"github.com/shoal/shoal/internal/health"
)

// Findings is what the processes of a host say.
type Findings struct {
	Surveys []health.Survey
	// Verdicts holds one for each survey, by its name.
	Verdicts map[string]health.Verdict
	// Processes is filled for Search.Counters.
	Processes []Process
	// Silent holds the pids that did not answer, or did so in another version of Shoal.
	Silent []int
}

type publisher struct {
	pid     int
	address string
}

// Search says what to ask this user's processes in this network namespace.
type Search struct {
	// PIDs limits it to those processes, if there are any.
	PIDs []int
	// Counters also gets each process's counters, and surveys only the communicators that are in use or in trouble.
	Counters bool
	// LongTraces puts all the calls that those processes have kept in their ranks' reports.
	LongTraces bool
}

// surveysAtOnce is how many communicators a process surveys side by side. A stopped rank delays each.
const surveysAtOnce = 16

// Find surveys the communicators of the processes with the given pids, or of all.
func Find(ctx context.Context, pids ...int) (Findings, error) { return Search{PIDs: pids}.Run(ctx) }

// collector gathers the answers of several processes.
type collector struct {
	Search
	mu    sync.Mutex
	found Findings
	taken map[string]bool
	own   []health.Survey
}

// Run makes the search.
func (s Search) Run(ctx context.Context) (Findings, error) {
	table, err := os.ReadFile("/proc/net/unix")
	if err != nil {
		return Findings{}, fmt.Errorf("cannot list this host's sockets: %w; mount /proc", err)
	}
	c := &collector{Search: s, found: Findings{Verdicts: map[string]health.Verdict{}}, taken: map[string]bool{}}
	var asking sync.WaitGroup
	for _, p := range parsePublishers(string(table)) {
		if len(s.PIDs) == 0 || slices.Contains(s.PIDs, p.pid) {
			asking.Go(func() {
				if err := c.question(ctx, p); err != nil && !errors.Is(err, unix.ECONNREFUSED) {
					c.keep(func() { c.found.Silent = append(c.found.Silent, p.pid) })
				}
			})
		}
	}
	asking.Wait()
	c.lengthenReports()
	slices.Sort(c.found.Silent)
	slices.SortFunc(c.found.Surveys, func(a, b health.Survey) int {
		return cmp.Or(len(b.Ranks)-len(a.Ranks), strings.Compare(a.Label, b.Label), a.Ranks[0].JobRank-b.Ranks[0].JobRank, strings.Compare(a.Name, b.Name))
	})
	return c.found, ctx.Err()
}

func (c *collector) keep(change func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	change()
}

// question has a process survey those of its communicators that no other has been asked about.
func (c *collector) question(ctx context.Context, p publisher) error {
	list, err := p.ask(ctx, question{Counters: c.Counters}, health.SurveyTime(0))
	if err != nil {
		return err
	}
	if list.Process != nil {
		c.keep(func() { c.found.Processes = append(c.found.Processes, *list.Process) })
		list.Names = list.Process.worthSurveying()
	}
	limit := health.SurveyTime(list.Largest) + judgingTime
	surveys, ctx := errgroup.WithContext(ctx)
	surveys.SetLimit(surveysAtOnce)
	for _, name := range list.Names {
		surveys.Go(func() error { return c.survey(ctx, p, name, limit) })
	}
	if c.LongTraces {
		surveys.Go(func() error {
			a, err := p.ask(ctx, question{Calls: true}, limit)
			c.keep(func() { c.own = append(c.own, a.Own...) })
			return err
		})
	}
	return surveys.Wait()
}

func (c *collector) survey(ctx context.Context, p publisher, name string, limit time.Duration) error {
	var taken bool
	if c.keep(func() { taken, c.taken[name] = c.taken[name], true }); taken {
		return nil
	}
	a, err := p.ask(ctx, question{Name: name}, limit)
	if err == nil && a.Survey != nil && valid(a.Survey) { // it may have been closed since
		c.keep(func() { c.found.Surveys, c.found.Verdicts[name] = append(c.found.Surveys, *a.Survey), a.Verdict })
	}
	return err
}

func (c *collector) lengthenReports() {
	for _, own := range c.own {
		i := slices.IndexFunc(c.found.Surveys, func(s health.Survey) bool { return s.Name == own.Name && len(s.Reports) == len(own.Reports) })
		for rank, r := range own.Reports {
			if i >= 0 && r != nil && valid(&own) {
				c.found.Surveys[i].Reports[rank] = r
			}
		}
	}
}

// parsePublishers reads the table of proc_net(5), in which a listener's connections repeat its address.
func parsePublishers(table string) (publishers []publisher) {
	prefix := socketPrefix()
	for word := range strings.FieldsSeq(table) {
		rest, ours := strings.CutPrefix(word, prefix)
		digits, _, _ := strings.Cut(rest, "-")
		if pid, err := strconv.Atoi(digits); ours && err == nil && !slices.Contains(publishers, publisher{pid, word}) {
			publishers = append(publishers, publisher{pid, word})
		}
	}
	return publishers
}

func valid(s *health.Survey) bool {
	return len(s.Ranks) > 0 && len(s.Ranks) == len(s.Reports) &&
		!slices.ContainsFunc(s.Reports, func(r *health.Report) bool { return r != nil && !r.Valid(len(s.Ranks)) })
}

func (p publisher) ask(ctx context.Context, q question, limit time.Duration) (a answer, err error) {
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	conn, err := new(net.Dialer).DialContext(ctx, "unix", p.address)
	if err != nil {
		return a, err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	if err := socket.CheckUser(conn); err != nil {
		return a, err
	}
	if err := errors.Join(json.NewEncoder(conn).Encode(q), json.NewDecoder(conn).Decode(&a)); err != nil {
		return a, err
	}
	if a.Version != bootstrap.WireVersion {
		return a, &bootstrap.VersionError{Theirs: uint16(a.Version)}
	}
	return a, nil
}
