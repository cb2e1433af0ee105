package selection

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"
)

const (
	offload = `{"algorithm=MPIR_Allreduce_intra_ccl": {"ccl=nccl": {}}}`
	own     = `{"algorithm=MPIR_Allreduce_intra_smp": {}}`
)

func TestAnEndlessFileIsRefused(t *testing.T) {
	if _, err := Read("/dev/zero"); err == nil || !strings.Contains(err.Error(), "/dev/zero: it is larger than the limit of 1 MiB") {
		t.Errorf("got %v", err)
	}
}

func TestDeepNestingIsRefused(t *testing.T) {
	for depth, want := range map[int]string{maxObjects: "not JSON", maxFileBytes: "limit of 20000 objects"} {
		if _, err := parse([]byte(strings.Repeat("[", depth))); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %s", err, want)
		}
	}
}

func mustParse(t *testing.T, format string, arguments ...any) *File {
	t.Helper()
	file, err := parse(fmt.Appendf(nil, format, arguments...))
	if err != nil {
		t.Fatal(err)
	}
	return file
}

func TestKeys(t *testing.T) {
	call := Call{Count: 5, Bytes: 40, Ranks: 7, Hosts: 2, InPlace: true}
	for want, keys := range map[bool]string{
		true: "any count=any comm_type=intra comm_hierarchy=parent count<=5 avg_msg_size<=40 avg_msg_size<41 " +
			"total_msg_size<=280 comm_size<8 comm_size<=7 comm_avg_ppn<4 is_commutative=yes is_op_built_in=yes " +
			"is_block_regular=yes is_sendbuf_inplace=yes is_node_consecutive=no is_multi_threaded=no",
		false: "comm_type=inter comm_hierarchy=flat count<=4 count<pow2 avg_msg_size<40 total_msg_size<280 comm_size<7 " +
			"comm_size=pow2 comm_size=node_comm_size comm_avg_ppn<=3 is_commutative=no is_sendbuf_inplace=no " +
			"is_node_consecutive=yes is_multi_threaded=yes collective=bcast",
	} {
		for key := range strings.FieldsSeq(keys) {
			if got := mustParse(t, `{%q: %s}`, key, offload).Selects(call); got != want {
				t.Errorf("%s holds: %v, want %v", key, got, want)
			}
		}
	}
	for _, key := range []string{"count<pow2", "comm_size=pow2", "comm_size = node_comm_size"} {
		if !mustParse(t, `{%q: %s}`, key, offload).Selects(Call{Count: 3, Ranks: 4, Hosts: 1}) {
			t.Errorf("%s does not hold", key)
		}
	}
}

func TestTheFirstTestThatHoldsIsNeverLeft(t *testing.T) {
	file := mustParse(t, "\uFEFF"+`{"collective=allreduce": { // as MPICH allows
		"avg_msg_size<=8": %[1]s, "avg_msg_size<=64": {"comm_size<=2": %[2]s}, "avg_msg_size=any": %[2]s,}}`, own, offload)
	for call, want := range map[Call]bool{
		{Bytes: 8, Ranks: 2}: false, {Bytes: 9, Ranks: 2}: true, {Bytes: 9, Ranks: 3}: false, {Bytes: 65, Ranks: 3}: true,
	} {
		if file.Selects(call) != want {
			t.Errorf("%+v: want %v", call, want)
		}
	}
	if file.ForMPICH != nil {
		t.Errorf("MPICH gets a file without its other collectives: %s", file.ForMPICH)
	}
}

func TestMPICHGetsAllButTheOffload(t *testing.T) {
	const layout = `{"collective=bcast": {"new_test": {"algorithm=new": {}}}, "collective=allreduce": {"count<=1": %s, "any": %s}}`
	file := mustParse(t, layout, own, offload)
	text := string(file.ForMPICH)
	if !json.Valid(file.ForMPICH) || strings.Contains(text, "ccl") || !strings.Contains(text, "new_test") || !strings.Contains(text, "smp") {
		t.Errorf("got %s", text)
	}
	if file.Digest != mustParse(t, "\n"+layout, own, offload).Digest || file.Digest == mustParse(t, layout, offload, own).Digest {
		t.Error("the digest does not follow the keys")
	}
}

func TestBadFiles(t *testing.T) {
	for text, want := range map[string]string{
		``:                                    "not JSON",
		`[]`:                                  "must be an object",
		`{"any": {}}`:                         "empty",
		`{"any": 1}`:                          "must be an object",
		"{\n" + `"avg_msg_size<=16K": OWN}`:   `line 2: "avg_msg_size<=16K" needs a whole number`,
		`{"comm_size>4": OWN}`:                "unknown",
		`{"is_commutative=true": OWN}`:        "unknown",
		`{"collective=AllReduce": OWN}`:       "unknown",
		`{"any": OWN, "count<=1": OWN}`:       "must come last",
		`{"count<=1": OWN, "count<=1": OWN}`:  "twice",
		`{"count<=1": OWN, "algorithm=x":{}}`: "alone",
		`{"algorithm=ccl": {}}`:               "MPIR_Allreduce_intra_ccl",
		`{"algorithm=MPIR_Allreduce_intra_ccl": {"ccl=gloo": {}}}`: "one of auto",
	} {
		if _, err := parse([]byte(strings.ReplaceAll(text, "OWN", own))); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", text, err, want)
		}
	}
}
