"""What the benchmarks are made of: workloads, contenders, and the rules between them."""
