package net

import (
	"errors"
	"sync"
	"testing"

	"github.com/shoal/shoal/internal/bootstrap"
	"github.com/shoal/shoal/internal/config"
)

func TestAllRanksFallBackToTCPOnlyIfTheSettingAllows(t *testing.T) {
	cfg := config.Default()
	cfg.SocketIfname, cfg.SHMDisable = "=lo", true
	groups, err := bootstrap.Local(t.Context(), cfg, 2)
	must(t, err)
	defer func() { must(t, errors.Join(groups[0].Close(nil), groups[1].Close(nil))) }()
	for _, net := range []string{config.UCX, config.Verbs, config.VerbsIfAble, config.AnyNetwork} {
		var opening sync.WaitGroup
		for rank, group := range groups {
			opening.Go(func() {
				own := *cfg
				if own.Net = net; rank == 1 {
					own.IBHCA = "=no_such_adapter"
				}
				opened, err := Open(t.Context(), group, &own, Options{Channels: 1, MaxBytes: maxBytes, Failed: func(error) {}})
				if (err == nil) != (net == config.VerbsIfAble || net == config.AnyNetwork) || err == nil && (opened.String() != "Socket" || opened.Close() != nil) {
					t.Errorf("SHOAL_NET=%s on rank %d: got %v", net, rank, err)
				}
			})
		}
		opening.Wait()
	}
}
