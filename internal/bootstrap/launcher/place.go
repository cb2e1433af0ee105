package launcher

// Place returns the rank and the size that a launcher gave this process. Unlike Detect it talks to nobody.
func Place(getenv func(string) string) (rank, size int, known bool) {
	env := &environment{get: getenv}
	sources := [][2]string{{"RANK", "WORLD_SIZE"}, {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"}, {"PMI_RANK", "PMI_SIZE"}}
	if inSlurmStep(env) {
		sources = append(sources, [2]string{"SLURM_PROCID", "SLURM_STEP_NUM_TASKS"}, [2]string{"SLURM_PROCID", "SLURM_NTASKS"})
	}
	for _, names := range sources {
		if env.has(names[0]) && env.has(names[1]) {
			l := env.read("", names[0], names[1], "")
			return l.Rank, l.Size, env.err == nil
		}
	}
	return 0, 0, false
}
