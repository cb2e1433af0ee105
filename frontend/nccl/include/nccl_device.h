#error "Shoal has no device-side API. Define SHOAL_NCCL_HOST_ONLY, or compile with NCCL's own headers."
