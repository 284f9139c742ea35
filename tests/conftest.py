import os

import jaxlib.version

# Most of the suite's time is compilation, which these flags shorten. The quick start and the
# notebooks run without them, and so does everything under `XLA_FLAGS= pytest`.
FLAGS = "--xla_backend_optimization_level=0"
if jaxlib.version.__version_info__ < (0, 11):  # Later versions abort on it.
    FLAGS += " --xla_cpu_use_fusion_emitters=false"
os.environ.setdefault("XLA_FLAGS", FLAGS)
