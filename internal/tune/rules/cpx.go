package rules

// CPX holds the rules for RCCL on eight MI300X in CPX mode. They are what shoal tune --from makes of the
// latencies that AMD has published for that machine, so they are for its 64 ranks only.
const CPX = `allreduce,0,120,ring,ll,-1,1,64
allreduce,121,576K,tree,ll,-1,1,64
allreduce,589825,1536K,tree,ll128,-1,1,64
allreduce,1572865,-1,ring,simple,-1,1,64
`
