package tune

import (
	"strings"
	"testing"

	"github.com/shoal/shoal/internal/algo"
	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/config"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/reduce"
)

func TestRMSNormKeepsRankOrderOrIsRefused(t *testing.T) {
	request := call.Shape{
		Collective: plan.AllReduce, Type: reduce.BFloat16, Count: 64 << 20,
		Epilogue: call.Normalising(&reduce.Norm{Hidden: 4096, Epsilon: 1e-6}, true),
	}
	if got := request.Pack().Unpack(); got != request {
		t.Errorf("%v came out of its packed form as %v", request, got)
	}
	choose := func(hosts int) (Choice, error) {
		m, _ := hostsOfEight(hosts)
		return (&Selector{Policy{Config: config.Default()}, m}).Choose(&request)
	}
	if choice, err := choose(8); err != nil || !algo.Of(choice.Algorithm).RankOrder {
		t.Errorf("64 ranks chose %v: %v", choice, err)
	}
	if _, err := choose(9); err == nil || !strings.Contains(err.Error(), "make a plain one") {
		t.Errorf("72 ranks got %v", err)
	}
}
