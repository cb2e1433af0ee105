package main

import (
	_ "embed"
	"slices"
)

//go:embed gloo/rank.py
var glooSource string

// shoalOverTCP makes every rank a host of its own.
var shoalOverTCP = []string{"SHOAL_SHM_DISABLE=1", "SHOAL_NET=tcp", "SHOAL_SOCKET_IFNAME==lo"}

// overTCP confines the MPIs to TCP on loopback, in each of the ways that they have, and adds Gloo.
func overTCP(s *settings, ucx, ucc, mpich peer) []peer {
	ucxTCP := []string{"UCX_TLS=tcp,self", "UCX_NET_DEVICES=lo", "UCX_TCP_TX_SEG_SIZE=256k", "UCX_TCP_RX_SEG_SIZE=256k"}
	ucx.env, ucc.env = slices.Concat(ucx.env, ucxTCP), slices.Concat(ucc.env, ucxTCP)

	own := ucx
	own.name, own.flags = "openmpi-tcp", openMPIFlags+" --mca pml ob1 --mca btl tcp,self --mca btl_tcp_if_include lo"

	ofi := mpich
	mpich.env = slices.Concat(keepHeap, ucxTCP, []string{"MPIR_CVAR_NOLOCAL=1", "MPIR_CVAR_CH4_NETMOD=ucx"})
	ofi.name = "mpich-ofi"
	ofi.env = slices.Concat(keepHeap, []string{"MPIR_CVAR_NOLOCAL=1", "MPIR_CVAR_CH4_NETMOD=ofi", "FI_PROVIDER=tcp", "FI_TCP_IFACE=lo"})

	// Gloo has threads of its own, which may do better with a core each or with all to share.
	gloo := peer{
		name: "gloo", prefix: s.torch, packages: []string{"pytorch-cpu", "numpy"}, script: glooSource,
		env: slices.Concat(keepHeap, []string{"GLOO_SOCKET_IFNAME=lo", "OMP_NUM_THREADS=1"}),
	}
	bound := gloo
	bound.name, bound.bound = "gloo-bound", true
	peers := []peer{ucx, ucc, own, mpich, ofi, gloo, bound}
	for _, policy := range []string{"batch", "idle"} {
		lowered := bound
		lowered.name, lowered.env = "gloo-"+policy, slices.Concat(bound.env, []string{"BENCH_GLOO_POLICY=" + policy})
		peers = append(peers, lowered)
	}
	return peers
}
