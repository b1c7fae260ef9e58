"""Where and how a job runs: chunks, threads, ranks and CUDA graphs."""
