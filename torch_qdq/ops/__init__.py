"""The public functions. Beside each stands the `OpDefinition` that joins its op to torch."""

import torch_qdq._extension  # noqa: F401  Defines the ops' schemas and kernels.
