"""The model families: one folder for each architecture, and the modules that they share.

To add a model, follow "Adding a model family" in docs/architecture.md.
Nothing outside the new folder changes, because `registry` imports every folder and reads its
`FAMILIES`. A folder has these files, of which only the first is required:

- `__init__.py` declares `FAMILIES`: the model's id, its download, and where its code is.
- `facts.py` reads config.json, and tells the node the model's options, limits and costs.
- `executor.py` runs one forward pass for many series at once, for the `packed` strategy. A larger
  network has a `network.py` beside it.
- `pipeline.py` wraps the makers' library, which is the reference for the executor's answers.
  Without it, stock AINode's pipeline is the reference, and `patch.py` may help that to run a batch.
- `benchmark.py` gives the published sizes, from which the benchmark makes random weights.

The node's process imports the first two files, so they must not import torch.

In the networks, the tokens of all series lie end to end, with no padding. `hidden` is the residual
stream, [tokens, width], and `normed` is its normalised form, ready for the next linear layer. A
series is scaled as (value - level) / scale.
"""
