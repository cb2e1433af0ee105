package config

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/shoal/shoal/internal/plan"
)

// Choice is what selection chooses for a call. Its zero value leaves the choice open.
type Choice interface {
	plan.Algorithm | plan.Protocol
	fmt.Stringer
}

// Allowed says which algorithms, or which protocols, each collective may use. The zero value allows all.
type Allowed[T Choice] struct {
	// Source is the setting as the user wrote it, such as "NCCL_ALGO=^Ring", for error messages.
	Source string

	denied [plan.NumCollectives]choiceSet
}

type choiceSet uint32

// Allows reports whether the collective may use the choice.
func (a Allowed[T]) Allows(c plan.Collective, choice T) bool { return a.denied[c]&(1<<choice) == 0 }

// Restricts reports whether anything is forbidden to the collective.
func (a Allowed[T]) Restricts(c plan.Collective) bool { return a.denied[c] != 0 }

// String gives the same text for any two settings that allow the same.
func (a Allowed[T]) String() string {
	// The last collective is rarely named, so it shows what the entry without a collective said.
	general := a.denied[plan.NumCollectives-1]
	entries := []string{describe[T](general)}
	for c, denied := range a.denied {
		if denied != general {
			entries = append(entries, plan.Collective(c).String()+":"+describe[T](denied))
		}
	}
	return strings.Join(entries, ";")
}

func (a *Allowed[T]) setSource(variable, text string) { a.Source = variable + "=" + text }

func describe[T Choice](denied choiceSet) string {
	switch denied {
	case 0:
		return "auto"
	case everyChoice[T]():
		return "^auto"
	}
	var names []string
	for choice := T(1); everyChoice[T]()&(1<<choice) != 0; choice++ {
		if denied&(1<<choice) == 0 {
			names = append(names, choice.String())
		}
	}
	return strings.Join(names, ",")
}

// everyChoice leaves out the open choice, which is never denied.
func everyChoice[T Choice]() choiceSet {
	if _, ok := any(T(0)).(plan.Algorithm); ok {
		return 1<<plan.NumAlgorithms - 2
	}
	return 1<<plan.NumProtocols - 2
}

var (
	algorithms = choices(plan.ParseAlgorithm, "collnet", "collnetdirect", "collnetchain", "nvls", "nvlstree")
	protocols  = choices(plan.ParseProtocol)
)

// grammar reads NCCL's syntax, "[collective:][^]a,b;collective:[^]c".
type grammar[T Choice] struct {
	parseChoice func(string) (T, error)
	foreign     []string // NCCL's names for what Shoal does not have
}

func choices[T Choice](parseChoice func(string) (T, error), foreign ...string) kind[Allowed[T]] {
	return kind[Allowed[T]]{"[list](#choosing-algorithms-and-protocols)", grammar[T]{parseChoice, foreign}.parse}
}

func (g grammar[T]) parse(text string) (Allowed[T], error) {
	var a Allowed[T]
	for i, entry := range splitList(text, ";") {
		affected, list := a.denied[:], entry
		if name, rest, named := strings.Cut(entry, ":"); named {
			c, err := plan.ParseCollective(name)
			if err != nil {
				return a, err
			}
			affected, list = a.denied[c:c+1], rest
		} else if i > 0 {
			return a, fmt.Errorf("only the first entry may lack a collective: write allreduce:%s, or join names with commas", entry)
		}
		denied, err := g.deniedBy(list)
		if err != nil {
			return a, err
		}
		for c := range affected {
			affected[c] = denied
		}
	}
	return a, nil
}

func (g grammar[T]) deniedBy(list string) (choiceSet, error) {
	list, inverted := strings.CutPrefix(strings.TrimSpace(list), "^")
	names := splitList(list, ",")
	if len(names) == 0 {
		return 0, errors.New("an entry names nothing: write [collective:][^]name,name")
	}
	var listed choiceSet
	for _, name := range names {
		choice, err := g.parseChoice(name)
		switch {
		case slices.Contains(g.foreign, strings.ToLower(strings.ReplaceAll(name, "_", ""))):
		case err != nil:
			return 0, err
		case choice == 0:
			listed = everyChoice[T]()
		default:
			listed |= 1 << choice
		}
	}
	if inverted || listed == 0 { // a list of only what Shoal lacks leaves the choice open
		return listed, nil
	}
	return everyChoice[T]() &^ listed, nil
}
