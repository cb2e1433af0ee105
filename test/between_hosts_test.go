package test

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/shoal/shoal"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/quant"
)

// exercises are what the ranks of runOnHosts do when SHOAL_TEST_EXERCISE names one.
var exercises = map[string]func(m *member) error{"plans": playPATAndRail, "compression": squeezeBetweenHosts}

// exerciseHosts gives the hosts consecutive ranks, which take the engines in turn.
func exerciseHosts(t *testing.T, exercise string, sizes []int, engines ...engine) {
	hosts, hostOf := make([]map[int]engine, len(sizes)), []string{}
	for host, size := range sizes {
		hosts[host] = map[int]engine{}
		for range size {
			hosts[host][len(hostOf)] = engines[len(hostOf)%len(engines)]
			hostOf = append(hostOf, strconv.Itoa(host))
		}
	}
	runOnHosts(t, hosts, "SHOAL_TEST_EXERCISE="+exercise, "SHOAL_TEST_HOSTS="+strings.Join(hostOf, ","))
}

// playPATAndRail has sizes of no slice, of one with padding, and of several.
func playPATAndRail(m *member) error {
	rng := rand.New(rand.NewPCG(1, 11))
	for _, algorithm := range []shoal.Algorithm{shoal.PAT, shoal.Rail} {
		for c := range plan.Barrier {
			for _, count := range []int{0, 13, 9001} {
				if !plan.Applies(c, plan.Algorithm(algorithm)) {
					continue
				}
				tr := complete(rng, trial{Collective: c, Algorithm: algorithm, Protocol: shoal.LL, Type: shoal.Float32}, m.Size(), 1)
				if tr.Count = count; plan.Bundles(c, plan.Algorithm(algorithm)) {
					tr.Varying = false
				}
				m.used = 0
				s := tr.write(m.Size())
				st := s.stage(m)
				var choice shoal.Choice
				if err := errors.Join(s.prepare(m, st)(shoal.Explain(&choice)), st.verify(m)); err != nil || choice.Algorithm != algorithm {
					return fmt.Errorf("%+v ran as %+v: %w", tr, choice, err)
				}
			}
		}
	}
	return nil
}

func TestPATAndRailOnOneHost(t *testing.T) {
	bothEngines(t, func(t *testing.T, e engine) { newWorld(t, e, 5).each(t, playPATAndRail) })
}

func TestPATAndRailWithStreamWaits(t *testing.T) {
	t.Setenv("SHOAL_STREAM_WAITS", "1")
	newWorld(t, onGPU, 4).each(t, playPATAndRail)
}

func TestPATAndRailBetweenHosts(t *testing.T) {
	t.Run("host", func(t *testing.T) { exerciseHosts(t, "plans", []int{3, 2, 2, 3, 2}, onHost) })
	t.Run("gpu", func(t *testing.T) { exerciseHosts(t, "plans", []int{2, 3, 2}, onGPU) })
	// One large host among small ones gives PAT two channels.
	t.Run("lopsided", func(t *testing.T) { exerciseHosts(t, "plans", []int{1, 7, 1, 1}, onHost) })
	t.Run("mixed", func(t *testing.T) { exerciseHosts(t, "plans", []int{3, 1}, onGPU, onHost) })
}

// sentAway returns the bytes that the rank has sent to other hosts.
func sentAway(m *member) (total int) {
	hostOf := strings.Split(os.Getenv("SHOAL_TEST_HOSTS"), ",")
	for peer, sent := range m.Stats().BytesSent {
		if hostOf[peer] != hostOf[m.Rank()] {
			total += int(sent)
		}
	}
	return total
}

func squeezeBetweenHosts(m *member) error {
	rng := rand.New(rand.NewPCG(1, 12))
	for _, c := range []plan.Collective{plan.AllReduce, plan.ReduceScatter, plan.AllGather} {
		for _, most := range []int{40, 3000, 3000} {
			if _, err := drawSqueeze(rng, c, most).playBetweenHosts(m); err != nil {
				return err
			}
		}
	}
	// This one is what auto should choose.
	s := squeeze{Collective: plan.AllReduce, Compression: shoal.CompressAuto, Type: shoal.Float32, Count: 96 << 11, Sigma: 1}
	sent, err := s.playBetweenHosts(m)
	total := []int64{int64(sent)}
	if err == nil {
		err = m.AllReduce(background, shoal.Slice(total), shoal.Slice(total), shoal.Sum)
	}
	hostOf := strings.Split(os.Getenv("SHOAL_TEST_HOSTS"), ",")
	if want := 2 * (len(slices.Compact(hostOf)) - 1) * quant.FP8.WireBytes(s.Count); err == nil && int(total[0]) != want {
		return fmt.Errorf("%d bytes crossed between hosts, want %d", total[0], want)
	}
	return err
}

// playBetweenHosts holds a call to the error bound, and all ranks to the same bits.
func (s squeeze) playBetweenHosts(m *member) (sent int, err error) {
	m.used = 0
	call, dst := s.stage(m)
	var choice shoal.Choice
	before := sentAway(m)
	if err := call(shoal.WithCompression(s.Compression), shoal.Explain(&choice)); err != nil {
		return 0, err
	}
	if sent = sentAway(m) - before; s.Compression == shoal.CompressAuto {
		s.Compression = shoal.CompressFP8
	}
	if choice.Algorithm != shoal.Rail || choice.Compression != s.Compression {
		return 0, fmt.Errorf("%+v ran as %+v", s, choice)
	}
	result, length := m.read(dst), s.Count*s.Type.Size()
	for part := range len(result) / max(1, length) {
		var terms [][]byte
		for rank := range m.Size() {
			if s.Collective == plan.ReduceScatter {
				terms = append(terms, s.input(rank, m.Size())[m.Rank()*length:][:length])
			} else if s.Collective == plan.AllReduce || rank == part {
				terms = append(terms, s.input(rank, m.Size()))
			}
		}
		if err := s.checkBound(result[part*length:][:length], terms, new([2]float64)); err != nil {
			return 0, fmt.Errorf("%+v, part %d: %w", s, part, err)
		}
	}
	if s.Collective == plan.ReduceScatter {
		return sent, nil
	}
	first := m.place(shoal.Uint8, result)
	if err := m.Broadcast(background, first, first, 0); err != nil || !bytes.Equal(m.read(first), result) {
		return 0, errors.Join(err, fmt.Errorf("%+v: rank 0 has other bits", s))
	}
	return sent, nil
}

func TestCompressionBetweenHosts(t *testing.T) {
	t.Setenv("SHOAL_NET", "tcp") // which auto takes for slow
	t.Run("2 of 8", func(t *testing.T) { exerciseHosts(t, "compression", []int{8, 8}, onHost) })
	t.Run("uneven", func(t *testing.T) { exerciseHosts(t, "compression", []int{3, 2, 4}, onHost) })
}
