package config

// Device holds the settings of the GPU engine.
type Device struct {
	MaxBlocks   int    // 0 means automatic
	CacheDir    string // "" when there is nowhere to cache
	NVRTC       string
	StreamWaits string // "0", "1", or "" to decide by the devices
	// RegisterTensors is "0", "expandable" or "1".
	RegisterTensors string
	ZeroCTA         bool
	LegacyRegister  bool
}

var deviceSettings = []setting{
	{
		name: "SHOAL_MAX_BLOCKS", aliases: []string{"NCCL_MAX_CTAS", "NCCL_MAX_NCHANNELS"},
		initial: "0", shared: true, lowestAlias: true,
		field: bind(count, func(c *Config) *int { return &c.MaxBlocks }),
		help:  "The most GPU thread blocks that one call uses. `0` chooses [from the links and the GPU](gpu-engine.md#sizes). You may set a higher number than that too. If both aliases are set, the lower one applies.",
	},
	{
		name: "SHOAL_ZERO_CTA", aliases: []string{"NCCL_CTA_POLICY"}, initial: "0", shared: true,
		field: bind(boolean, func(c *Config) *bool { return &c.ZeroCTA }),
		help:  "Whether all-gathers and all-to-alls on windows [run on the copy engines](gpu-windows.md#collectives-without-multiprocessors). The alias asks for that with `2` or `ZERO`.",
	},
	{
		name: "SHOAL_CACHE_DIR", unset: "`$XDG_CACHE_HOME/shoal` or `~/.cache/shoal`",
		field: bind(path, func(c *Config) *string { return &c.CacheDir }),
		help:  "Where the [GPU kernels](install.md#the-gpu-kernels) and the PyTorch backend are kept once they have been compiled.",
	},
	{
		name: "SHOAL_NVRTC", unset: "searched for",
		field: bind(path, func(c *Config) *string { return &c.NVRTC }),
		help:  "The path of NVRTC, NVIDIA's runtime compiler, or of its folder. It is needed only for [kernels that are not compiled yet](install.md#compilers).",
	},
	{
		name: "SHOAL_STREAM_WAITS", unset: "for processes that share a GPU without MPS", shared: true,
		field: bind(oneOf("0", "1"), func(c *Config) *string { return &c.StreamWaits }),
		help:  "Whether a rank [waits for its peers on the stream](gpu-engine.md#stream-waits), instead of in a kernel.",
	},
	{
		name: "SHOAL_LEGACY_REGISTER", aliases: []string{"NCCL_LEGACY_CUDA_REGISTER", "TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK"}, initial: "0",
		field: bind(boolean, func(c *Config) *bool { return &c.LegacyRegister }),
		help:  "Whether `ncclCommRegister` lets other processes map memory from `cudaMalloc` or `hipMalloc`. Deregistering such memory [can hang some programs](nccl.md#memory-from-cudamalloc).",
	},
	{
		name: "SHOAL_REGISTER_TENSORS", initial: "0",
		field: bind(oneOf("0", "expandable", "1"), func(c *Config) *string { return &c.RegisterTensors }),
		help:  "Which segments of PyTorch's allocator [are registered when large collectives use them](gpu-engine.md#pytorchs-segments): none, expandable ones, or all. A GPU that is nearly full may then run out of memory.",
	},
}
