package config

import (
	"slices"
	"strconv"
	"strings"
	"sync"
)

// Plugins holds what decides which of NCCL's net plugins is loaded, and what it is told.
type Plugins struct {
	// NetPlugins are tried in order. Nil means the usual files, and an empty list none.
	NetPlugins []string

	confFiles []layer
}

var netPluginSettings = []setting{
	{
		name: "SHOAL_NET_PLUGIN", aliases: []string{"NCCL_NET_PLUGIN"}, unset: "`libnccl-net.so`, `librccl-net.so`",
		field: bind(pluginList, func(c *Config) *[]string { return &c.NetPlugins }),
		help:  "The [net plugins](net-plugins.md) to try: paths, or `NAME` for `libnccl-net-NAME.so`.",
	},
}

var pluginList = kind[[]string]{"`name,name`, `none`", func(text string) ([]string, error) {
	names := []string{}
	for name := range strings.SplitSeq(text, ",") {
		if name = strings.TrimSpace(name); name != "" && !strings.EqualFold(name, "none") {
			names = append(names, name)
		}
	}
	return names, nil
}}

// NetPluginName returns the name that a net plugin must have, or "" if any will do.
func (c *Config) NetPluginName() string {
	if !c.NamesPlugin() {
		return ""
	}
	return strings.TrimPrefix(c.Net, namedNetwork)
}

// NetPluginTrafficClass returns the traffic class of the program's ncclConfig_t, or -1. It leaves out NCCL_IB_TC, which a
// plugin reads itself, since a plugin may use this one as the service level too.
func (c *Config) NetPluginTrafficClass() int {
	v := c.given["SHOAL_IB_TC"]
	if class, err := strconv.Atoi(v.Value); err == nil && v.Origin == programOrigin {
		return class
	}
	return -1
}

// ConfVariables returns what the conf files set, apart from Shoal's own variables. NCCL puts those in the
// environment, which is where plugins look.
func (c *Config) ConfVariables() map[string]string {
	variables := map[string]string{}
	for _, file := range slices.Backward(c.confFiles) {
		for name, v := range file {
			if !strings.HasPrefix(name, "SHOAL_") {
				variables[name] = v.Value
			}
		}
	}
	return variables
}

// overwritten maps an entry that loading a plugin put in the environment to the entry before it, or to "".
var overwritten sync.Map

// Disregard makes Load undo the change between two environments. Plugins set variables for NCCL's sake, and ranks
// that have loaded one must still agree with those that have not.
func Disregard(before, after []string) {
	for _, entry := range after {
		if slices.Contains(before, entry) {
			continue
		}
		name, _, _ := strings.Cut(entry, "=")
		earlier := ""
		if i := slices.IndexFunc(before, func(e string) bool { return strings.HasPrefix(e, name+"=") }); i >= 0 {
			earlier = usersOwn(before[i : i+1])[0]
		}
		overwritten.Store(entry, earlier)
	}
}

func usersOwn(environ []string) []string {
	own := slices.Clone(environ)
	for i, entry := range own {
		if earlier, found := overwritten.Load(entry); found {
			own[i] = earlier.(string)
		}
	}
	return own
}
