"""The tests and benchmarks behind `scripts/gpu.sh`. They need nothing but torch and rankguard."""
