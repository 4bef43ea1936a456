"""New values for the tensors of layers that are not trained, such as those of a critic."""

import torch
from torch import Tensor


@torch.no_grad()
def reset_tensor(name: str, tensor: Tensor) -> Tensor:
    """Initialise `tensor` in place as PyTorch would, with zero biases. `name` is its key in a state dict."""
    if tensor.dim() > 1:
        bound = max(1, tensor[0].numel()) ** -0.5
        return tensor.uniform_(-bound, bound)
    return tensor.fill_(name.endswith(("weight", "running_var")))
