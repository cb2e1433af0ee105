package tune

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"

	"github.com/shoal/shoal/internal/algo"
	"github.com/shoal/shoal/internal/config"
	"github.com/shoal/shoal/internal/tune/plugin"
	"github.com/shoal/shoal/internal/tune/rules"
)

// Tuning is what a communicator's rule file and tuner plugin say. The zero value says nothing.
type Tuning struct {
	path   string
	rules  []rules.Rule
	nodes  int
	plugin *plugin.Plugin
}

// LoadTuning reads the rule file and starts the plugin that the settings name. hostOf has each rank's host.
func LoadTuning(cfg *config.Config, id uint64, hostOf []int, log *slog.Logger) (t Tuning, err error) {
	s := algo.SpreadOf(hostOf)
	if t.path, t.nodes = cfg.TunerFile, s.Sets; t.path != "" {
		if t.rules, err = rules.Read(t.path); err != nil {
			if t.rules = nil; cfg.Excuse(err, "SHOAL_TUNER_CONFIG_FILE") != nil {
				return t, fmt.Errorf("%s: %w", cfg.Spelling("SHOAL_TUNER_CONFIG_FILE"), err)
			}
		}
		read := len(t.rules)
		t.rules = slices.DeleteFunc(t.rules, func(r rules.Rule) bool {
			return !r.Serves(r.Device, s.Sets, s.Ranks) || !r.Algorithm.InShoal()
		})
		log.Info("read a rule file", "path", t.path, "rules", read, "for_this_communicator", len(t.rules))
	}
	if cfg.TunerPlugin == "" || strings.EqualFold(cfg.TunerPlugin, "none") {
		return t, nil
	}
	shape := plugin.Communicator{ID: id, Ranks: s.Ranks, Nodes: s.Sets, FewestOnNode: s.Fewest, MostOnNode: s.Most}
	switch t.plugin, err = plugin.Open(cfg.TunerPlugin, shape, log); {
	case err == nil:
		log.Info("started a tuner plugin", "name", t.plugin.Name, "version", t.plugin.Version)
	case !errors.Is(err, plugin.ErrOwn): // as in NCCL, this stops nothing
		log.Warn("going on without the tuner plugin: correct or unset "+cfg.Spelling("SHOAL_TUNER_PLUGIN"), "error", err)
	}
	return t, nil
}

// Describe returns settings by which ranks can tell that they would choose alike. Paths and comments may differ.
func (t *Tuning) Describe() []config.Value {
	file := config.Value{Name: config.LoadedRules, Text: "no rules"}
	if len(t.rules) > 0 {
		file.Text = fmt.Sprintf("%d rules, digest %.4x", len(t.rules), sha256.Sum256([]byte(rules.Format(t.rules))))
	}
	tuner := config.Value{Name: config.LoadedPlugin, Text: "none"}
	if t.plugin != nil {
		tuner.Text = fmt.Sprintf("%s, with answers of digest %.4x", t.plugin.Name, t.sampleAnswers())
	}
	return []config.Value{file, tuner}
}

// sampleAnswers tells apart copies of a plugin that have read different settings of their own.
func (t *Tuning) sampleAnswers() []byte {
	var costs plugin.Table
	for entry := range costs {
		costs[entry] = float32(1 + entry)
	}
	digest := sha256.New()
	for _, c := range rules.NCCLCollectives {
		for bytes := 16; bytes <= 16<<30; bytes *= 4 {
			fmt.Fprint(digest, t.plugin.Adjust(c, bytes, costs))
		}
	}
	return digest.Sum(nil)
}

// Narrow drops what the settings no longer name, once the ranks have settled them.
func (t *Tuning) Narrow(cfg *config.Config) {
	if cfg.TunerFile == "" {
		t.rules = nil
	}
	if cfg.TunerPlugin == "" {
		t.Close()
		t.plugin = nil
	}
}

// Close ends the plugin's context.
func (t *Tuning) Close() {
	if t.plugin != nil {
		t.plugin.Close()
	}
}
