package status

import (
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

	"github.com/shoal/shoal/internal/bootstrap"
	"github.com/shoal/shoal/internal/bootstrap/socket"
	"github.com/shoal/shoal/internal/health"
)

// Findings is what the processes of a host say.
type Findings struct {
	Surveys []health.Survey
	// Silent holds the pids that did not answer, or did so in another version of Shoal.
	Silent []int
}

type publisher struct {
	pid     int
	address string
}

// Find surveys the communicators of this user's processes in this network namespace; only of those with the
// given pids, if there are any.
func Find(ctx context.Context, pids ...int) (Findings, error) {
	table, err := os.ReadFile("/proc/net/unix")
	if err != nil {
		return Findings{}, fmt.Errorf("cannot list this host's sockets: %w; mount /proc", err)
	}
	publishers := slices.DeleteFunc(parsePublishers(string(table)), func(p publisher) bool {
		return len(pids) > 0 && !slices.Contains(pids, p.pid)
	})

	var found Findings
	var mu sync.Mutex
	var asking sync.WaitGroup
	taken := map[string]bool{}
	for _, p := range publishers {
		asking.Go(func() {
			surveys, err := p.survey(ctx, func(name string) bool {
				mu.Lock()
				defer mu.Unlock()
				first := !taken[name]
				taken[name] = true
				return first
			})
			mu.Lock()
			defer mu.Unlock()
			found.Surveys = append(found.Surveys, surveys...)
			if err != nil && !socket.Refused(err) {
				found.Silent = append(found.Silent, p.pid)
			}
		})
	}
	asking.Wait()
	slices.Sort(found.Silent)
	slices.SortFunc(found.Surveys, func(a, b health.Survey) int { return strings.Compare(a.Name, b.Name) })
	return found, ctx.Err()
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

// survey covers those of the process's communicators that take agrees to.
func (p publisher) survey(ctx context.Context, take func(name string) bool) ([]health.Survey, error) {
	list, err := p.ask(ctx, question{}, 0)
	if err != nil {
		return nil, err
	}
	var surveys []health.Survey
	for _, name := range list.Names {
		if !take(name) {
			continue
		}
		a, err := p.ask(ctx, question{Name: name}, list.Largest)
		if err != nil {
			return surveys, err
		}
		if a.Survey != nil && valid(a.Survey) { // it may have been closed since
			surveys = append(surveys, *a.Survey)
		}
	}
	return surveys, nil
}

func valid(s *health.Survey) bool {
	return len(s.Ranks) == len(s.Reports) &&
		!slices.ContainsFunc(s.Reports, func(r *health.Report) bool { return r != nil && !r.Valid(len(s.Ranks)) })
}

// ask allows for a survey of so many ranks.
func (p publisher) ask(ctx context.Context, q question, ranks int) (a answer, err error) {
	ctx, cancel := context.WithTimeout(ctx, health.SurveyTime(ranks))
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
