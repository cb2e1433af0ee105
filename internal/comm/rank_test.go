package comm

import (
	"strings"
	"testing"

	"github.com/shoal/shoal/internal/bootstrap"
)

func TestRanksOfDifferentVersionsAreNamed(t *testing.T) {
	peers := []bootstrap.Peer{{Hostname: "a"}, {Hostname: "b"}, {Hostname: "c"}}
	err := checkVersions([]introduction{{Version: "1.2.0"}, {Version: "1.2.0"}, {Version: "1.3.0"}}, peers)
	if err == nil || !strings.Contains(err.Error(), "rank 0 (a) runs Shoal 1.2.0 and rank 2 (c) runs Shoal 1.3.0") {
		t.Errorf("got %v", err)
	}
}
