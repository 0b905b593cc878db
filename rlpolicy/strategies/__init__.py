"""The fast path: running all the gradient updates of an iteration as a graph, inside one Lightning step.

A run takes one of three paths. *stock* is Lightning's own step. *traced* runs a graph of the update without autograd
or allocation. *fused* runs the same graph, compiled by Inductor.

- `fused`: the Lightning strategies. Start here.
- `paths`: which path a run takes, and why.
- `runner`: traces the update, picks an executor for its graph, and runs it for each minibatch.
- `update`, `adam`: the update as tensor code, on one rank or on several.
- `static_graph`, `kernels`, `cuda_graph`: the executors that need no compiler.
- `torch_internals`, `lightning_internals`: the private calls, to check when either library changes.
"""
