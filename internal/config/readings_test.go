package config

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
)

func TestAliasesHaveNCCLsMeaning(t *testing.T) {
	withFiles(t, nil)
	const odd, plain = 1, 0
	for _, c := range []struct {
		variable, want string
		warnings       int
	}{
		{"NCCL_IB_GID_INDEX=3,6", "3", odd},
		{"RCCL_IB_GID_INDEX= +0x1F ", "31", plain},
		{"NCCL_IB_GID_INDEX=03", "3", plain},
		{"NCCL_IB_GID_INDEX=010", "8", odd},
		{"NCCL_IB_GID_INDEX=08", "0", odd},
		{"NCCL_IB_GID_INDEX=0x", "0", odd},
		{"NCCL_IB_GID_INDEX=1_0", "1", odd},
		{"NCCL_IB_GID_INDEX=auto", "0", odd},
		{"NCCL_IB_GID_INDEX=-1", "", plain},
		{"NCCL_IB_GID_INDEX=-3", "", odd},
		{"NCCL_IB_GID_INDEX=256", "", odd},
		{"NCCL_IB_TC=362", "106", odd},
		{"NCCL_IB_TC=-1", "", plain},
		{"NCCL_IB_TC=99999999999999999999", "", odd},

		{"NCCL_P2P_DISABLE=1", "true", plain},
		{"NCCL_P2P_DISABLE=1;", "true", odd},
		{"NCCL_P2P_DISABLE=2", "false", odd},
		{"NCCL_P2P_DISABLE=true", "false", odd},
		{"NCCL_SHM_DISABLE=-1", "false", odd},
		{"NCCL_SHM_DISABLE=1.0", "true", odd},
		{"NCCL_IB_DISABLE=-1", "true", odd},
		{`NCCL_IB_DISABLE="1"`, "false", odd},
		{"RCCL_MSCCL_ENABLE=on", "false", odd},
		{"RCCL_MSCCL_ENABLE=2", "true", odd},
		{"RCCL_LOW_PRECISION_ENABLE_ALLTOALL=maybe", "false", odd},

		{"NCCL_MAX_CTAS=8k", "8", odd},
		{"NCCL_MAX_CTAS=0", "0", odd},
		{"NCCL_MAX_CTAS=4294967300", "4", odd},
		{"NCCL_MAX_NCHANNELS=0", "1", odd},
		{"NCCL_MAX_NCHANNELS=-1", "1", odd},
		{"NCCL_MAX_NCHANNELS=-2", "0", plain},
		{"NCCL_CTA_POLICY=2", "true", plain},
		{"NCCL_CTA_POLICY=1", "false", plain},
		{"NCCL_CTA_POLICY=3", "false", odd},
		{"NCCL_CTA_POLICY=efficiency|Zero", "true", plain},
		{"NCCL_CTA_POLICY=ZERO|none", "true", odd},
		{"NCCL_TOPO_DUMP_FILE_RANK=-1", "-1", plain},
		{"NCCL_TOPO_DUMP_FILE_RANK=-7", "-1", odd},
		{"NCCL_TOPO_DUMP_FILE_RANK=all", "0", odd},

		{"NCCL_P2P_LEVEL=PXN", "PXN", plain},
		{"NCCL_P2P_LEVEL=9", "SYS", plain},
		{"NCCL_P2P_LEVEL=0,1", "LOC", odd},
		{"NCCL_P2P_LEVEL=loc", "", odd},
		{"NCCL_P2P_LEVEL=-1", "", odd},
		{"NCCL_SOCKET_FAMILY=af_inet6", "", odd},
		{"NCCL_NET=gIB", "plugin:gib", plain},
		{"NCCL_NET=UCX", "ucx", plain},
		{"NCCL_NET_GDR_LEVEL=3", "PHB", plain},
		{"NCCL_NET_GDR_READ=-2", "true", plain},
		{"NCCL_SOCKET_NTHREADS=0", "0", odd},
		{"NCCL_DEBUG=LOUD", "WARN", odd},

		{"NCCL_SOCKET_IFNAME=^=lo,docker0,", "^=lo,docker0", plain},
		{"NCCL_SOCKET_IFNAME=,eth,,ib", "eth,ib", odd},
		{"NCCL_SOCKET_IFNAME==eth0:1,:2", "=eth0", odd},
		{"NCCL_SOCKET_IFNAME=eth,^lo", "eth", odd},
		{"NCCL_SOCKET_IFNAME=^lo,^docker", "^lo", odd},
		{"NCCL_SOCKET_IFNAME=^lo, eth0", "^lo", odd},
		{"NCCL_SOCKET_IFNAME=^", "", odd},
		{"NCCL_SOCKET_IFNAME=x", "", odd},
		{"NCCL_SOCKET_IFNAME=,,", "", odd},
		{"NCCL_IB_HCA==mlx5_0:1:0:2,mlx5_1::1", "=mlx5_0:1,mlx5_1", plain},
		{"NCCL_IB_HCA=mlx5_0:01x,mlx5_1:-1", "mlx5_0:1,mlx5_1", odd},
		{"NCCL_IB_HCA==", "", odd},

		{"NCCL_COMM_ID=head.example:4000", "head.example:4000", plain},
		{"NCCL_COMM_ID=[fe80::1%eth0]:4000", "[fe80::1%eth0]:4000", plain},
		{"NCCL_COMM_ID=[::1]:4000/tcp", "[::1]:4000", odd},
		{"NCCL_COMM_ID=a:4000:1,b:4001", "a:4000", odd},
		{"NCCL_COMM_ID=head", "head:65535", odd},
		{"NCCL_COMM_ID=head:70000", "head:4464", odd},
		{"NCCL_COMM_ID=head:0", "", odd},
		{"NCCL_COMM_ID=127.1:80", "127.0.0.1:80", odd},
		{"NCCL_COMM_ID=0x7f.0.0.010:80", "127.0.0.8:80", odd},
		{"NCCL_COMM_ID=1.2.3.4.5:80", "1.2.3.4.5:80", plain},

		{"NCCL_ALGO=Ring,;", "ring", plain},
		{"NCCL_ALGO=:Ring:", "ring", odd},
		{"NCCL_ALGO=allreduce::ring:tree", "auto;allreduce:ring", odd},
		{"NCCL_ALGO=ring;allreduce:^", "ring;allreduce:auto", odd},
		{"NCCL_PROTO=^", "auto", odd},
		{"NCCL_PROTO=,", "auto", odd},
		{"NCCL_PROTO=;", "auto", odd},
	} {
		name, _, _ := strings.Cut(c.variable, "=")
		r := Examine([]string{c.variable})
		got, said := settingsBySpelling()[name].field.text(r.Config), warnings(r)
		if got != c.want || r.Problems != nil || len(said) != c.warnings || len(r.Remarks) != 1 {
			t.Errorf("%s: got %q, %v, %v; want %q and %d warnings", c.variable, got, r.Problems, r.Remarks, c.want, c.warnings)
		}
	}
	said := warnings(Examine([]string{"NCCL_IB_GID_INDEX=3,6", "NCCL_COMM_BLOCKING=2"}))
	if want := []string{
		`NCCL_IB_GID_INDEX="3,6" is taken to mean "3": write a whole number from 0 to 255`,
		`NCCL_COMM_BLOCKING="2" is ignored: write 0 or 1`,
	}; !slices.Equal(said, want) {
		t.Errorf("got %q, want %q", said, want)
	}
}

func TestBlockLimitsCombineAsInNCCL(t *testing.T) {
	withFiles(t, nil)
	for variables, want := range map[string]int{
		"NCCL_MAX_CTAS=16 NCCL_MAX_NCHANNELS=2": 2, "NCCL_MAX_CTAS=16": 16, "NCCL_MAX_NCHANNELS=32": 8, "NCCL_MAX_CTAS=0": 8,
		"SHOAL_MAX_BLOCKS=24 NCCL_MAX_NCHANNELS=2": 24,
	} {
		if got := survey(strings.Fields(variables), map[string]string{"NCCL_MAX_CTAS": "8"}).Config.MaxBlocks; got != want {
			t.Errorf("%s beside the program's 8: got %d, want %d", variables, got, want)
		}
	}
}

// A new alias that can refuse a value needs a reading.
func FuzzAliasesRefuseOnlyWhatNCCLDoes(f *testing.F) {
	for _, text := range []string{"junk", "-5", "3,6", "^", "=,", "[", "[]:1", ":;", "99999999999", "1e99", "0x"} {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		for name, s := range settingsBySpelling() {
			_, err := load(name + "=" + text)
			if err != nil && name != s.name && !slices.Contains([]string{"SHOAL_ALGO", "SHOAL_PROTO", "SHOAL_COMM_ID"}, s.name) {
				t.Error(err)
			}
		}
	})
}

func TestRanksSettleWhatDiffersThroughAliases(t *testing.T) {
	for _, c := range []struct{ ranks, setting, want string }{
		{"|NCCL_MAX_NCHANNELS=16|NCCL_MAX_CTAS=4", "SHOAL_MAX_BLOCKS", "4"},
		{"|NCCL_P2P_LEVEL=LOC", "SHOAL_P2P_DISABLE", "true"},
		{"NCCL_NET=IB|NCCL_NET=IB NCCL_IB_DISABLE=1", "SHOAL_NET", "tcp"},
		{"NCCL_NET=UCX|NCCL_NET=IB", "SHOAL_NET", "auto"},
		{"|NCCL_ALGO=broadcast:tree|NCCL_ALGO=ring", "SHOAL_ALGO", "auto;broadcast:tree"},
		{"RCCL_LOW_PRECISION_ENABLE=1|", "SHOAL_LOW_PRECISION_ENABLE", "false"},
		{"MSCCL_ALGO_DIR=/a|MSCCL_ALGO_DIR=/b", "SHOAL_MSCCL_ENABLE", "true"},
		{"NCCL_MAX_CTAS=4|SHOAL_MAX_BLOCKS=8", "SHOAL_MAX_BLOCKS", "refused"},
		{"|SHOAL_P2P_LEVEL=LOC", "SHOAL_P2P_DISABLE", "refused"},
		{"NCCL_MAX_CTAS=4|SHOAL_DETERMINISTIC=1", "SHOAL_DETERMINISTIC", "refused"},
	} {
		var configs []*Config
		var byRank [][]Value
		for variables := range strings.SplitSeq(c.ranks, "|") {
			own := mustLoad(t, append(strings.Fields(variables), "SHOAL_DEBUG=none")...)
			configs, byRank = append(configs, own), append(byRank, own.Shared())
		}
		for rank, own := range configs {
			got := "refused"
			if settled, err := own.Settle(byRank, rank); err == nil {
				got = settingsBySpelling()[c.setting].field.text(settled)
			} else if !strings.HasPrefix(err.Error(), c.setting) {
				got = err.Error()
			}
			if got != c.want || !slices.Equal(own.Shared(), byRank[rank]) {
				t.Errorf("%s: rank %d got %s, want %s and its own settings unchanged", c.ranks, rank, got, c.want)
			}
		}
	}
}

func TestEverySharedAliasHasACompromise(t *testing.T) {
	for _, s := range settings {
		if _, has := compromises[s.name]; has != (s.shared && (s.aliases != nil || s.name == "SHOAL_BATCH_INVARIANT")) { // which NCCL_ALGO sets
			t.Errorf("%s: has a compromise: %v", s.name, has)
		}
	}
}

func TestOnlyAliasesExcuseAFile(t *testing.T) {
	fault := errors.New("no such file")
	for name, want := range map[string]error{"NCCL_TOPO_FILE": nil, "SHOAL_TOPO_FILE": fault} {
		if got := mustLoad(t, name+"=x", "SHOAL_DEBUG=none").Excuse(fault, "SHOAL_TOPO_FILE"); fmt.Sprint(got) != fmt.Sprint(want) {
			t.Errorf("%s: got %v, want %v", name, got, want)
		}
	}
}
