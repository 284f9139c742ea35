import os

# Most of the suite's time is compilation, which these flags more than halve. The quick start and
# the notebooks run without them, and so does everything under `XLA_FLAGS= pytest`.
os.environ.setdefault(
    "XLA_FLAGS", "--xla_backend_optimization_level=0 --xla_cpu_use_fusion_emitters=false"
)
