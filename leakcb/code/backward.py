"""What counts as a backward, wherever leakcb asks. Imports no torch."""

FILLS_GRAD = "backward|manual_backward|chunked_backward"
"""A pattern for the backwards that add to the parameters' `.grad`: torch's, Lightning's and leakcb's own."""
BACKWARD_CALLS = (*FILLS_GRAD.split("|"), "grad")
"""Those, and `torch.autograd.grad`, which returns its gradients."""
